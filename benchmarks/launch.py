"""What a call costs the host, beside `torch.add`, on the best device present.

python benchmarks/launch.py
"""

import timeit

import torch

import zellige
import zellige.language as T

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def program(n, dtype="float32", tile=(1024, 128)):
    block, threads = tile

    @T.prim_func
    def add(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype), out: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=threads) as at:
            for i in T.Parallel(block):
                out[at * block + i] = a[at * block + i] + b[at * block + i]

    return add


@zellige.jit
def eager_add(a, b, block=1024):
    n = T.dynamic("n")
    a: T.Tensor((n,), T.float32)
    b: T.Tensor((n,), T.float32)
    out = T.empty((n,), T.float32)
    with T.Kernel(T.ceildiv(n, block), threads=128) as at:
        for i in T.Parallel(block):
            out[at * block + i] = a[at * block + i] + b[at * block + i]
    return out


def microseconds(call):
    call()
    samples = []
    for _ in range(25):
        samples.append(timeit.timeit(call, number=200) / 200 * 1e6)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    return min(samples)


def main():
    a, b, out = (torch.randn(1024, device=DEVICE) for _ in range(3))
    factory = zellige.jit(program)
    fixed, dynamic = factory(1024), zellige.compile(program(T.dynamic("n")), out_idx=-1)
    rows = {
        "torch.add(a, b, out=out)": lambda: torch.add(a, b, out=out),
        "kernel(a, b, out)": lambda: fixed(a, b, out),
        "torch.add(a, b)": lambda: torch.add(a, b),
        "kernel(a, b), dynamic size": lambda: dynamic(a, b),
        "eager function": lambda: eager_add(a, b),
        "lazy function, no launch": lambda: factory(1024, "float32"),
    }
    if DEVICE == "cpu":
        arrays = [tensor.numpy() for tensor in (a, b, out)]
        rows["kernel(a, b, out), NumPy"] = lambda: fixed(*arrays)
    for name, call in rows.items():
        print(f"{name:30}{microseconds(call):7.2f} us on {DEVICE}")


if __name__ == "__main__":
    main()
