"""LLVM assembly for the form of IR that `zellige.cpu.isa` describes."""
