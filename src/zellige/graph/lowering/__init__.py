"""From a graph to kernel launches.

arguments    the arrays that a call takes, their gradients, and whether those that it writes overlap
executable   control flow on the host, with straight runs of operators as segments
specialise   a segment with calls inlined and every shape known, at least as symbols
folding      operators on constants, computed now
decompose    a function as a few primitives (`tensors`): views, maps, reductions, products
indices      proofs and checks that indices are in range
factors      panels for the constant factors of a CPU's products, and aligned rows for a GPU's large ones
overwrites   which tensors take another's memory, and an order in which that is safe
fusion       which tensors are stored, and so which kernel computes what
sweeps       updates of whole inputs, many to a kernel
formulas     each kernel as plain data
gaps         which kernels share a launch, and what each reads before the last has ended
schedules    the tiles for that data, on a given machine
products     which template multiplies, for products that are not plain
programs     a tile program for that data
memory       one arena for the tensors between kernels
plan         the kernels in order, with the place of each operand
stages       a backward pass's plan in parts, between which memory is freed
launches     from sizes to a plan's launches, replayed as a CUDA graph where that can be
"""
