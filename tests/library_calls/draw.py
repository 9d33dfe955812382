"""Draws the arguments of a call, and compares what two functions make of them."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from zellige.kernels import torch as ref
from zellige.kernels.testing.numeric import assert_equal
from zellige.kernels.testing.quant import quant_level_rank

BF16, F32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
PLAIN, ROUNDED, PACKED_TMA = (False, False, False), (False, True, False), (True, True, True)
SCALE_OPTIONS = (PLAIN, ROUNDED, PACKED_TMA, (True, False, False), (False, True, True))
CALLS = {}


@dataclass
class Call:
    """`reference` takes the same arguments. `defined` drops what may differ from `(result, args)`."""

    args: tuple
    reference: Callable
    exact: bool = False
    defined: Callable = lambda result, args: (result, args)

    def copy_of_args(self):
        def copy(x):
            storage = x.untyped_storage().clone()
            return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

        return tree_map_only(torch.Tensor, copy, self.args)

    def outcome(self, function):
        args = self.copy_of_args()
        return self.defined(function(*args), args)

    def check(self, function, reference=None, close=None):
        """Compare the results and every argument afterwards."""
        (got, structure), (want, wanted) = (
            tree_flatten(self.outcome(f)) for f in (function, reference or self.reference)
        )
        assert structure == wanted
        for ours, theirs in zip(got, want, strict=True):
            if not isinstance(theirs, torch.Tensor):
                assert ours == theirs
            elif self.exact or not theirs.is_floating_point():
                assert_equal(ours, theirs, check_stride=False)
            else:
                (close or assert_close)(ours, theirs)


def assert_close(got, want):
    """Equal but for the order of sums: one step of a narrow type, and a little of the largest value."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype == E4M3:
        steps = (quant_level_rank(got, "e4m3") - quant_level_rank(want, "e4m3")).abs()
        assert (steps <= 1).all() and steps.sum() <= 2 + want.numel() // 50
    elif want.numel():
        slack = 1e-5 * max(want.nan_to_num(0).abs().max().item(), 0.1)
        torch.testing.assert_close(
            got, want, rtol=2**-7 if want.dtype == BF16 else 1e-4, atol=slack, equal_nan=True
        )


def resolve(package, name):
    return functools.reduce(getattr, name.split("."), package)


class Draw:
    def __init__(self, device, seed=None, **fixed):
        self.device, self.fixed = device, fixed
        self.random = None if seed is None else random.Random(seed)
        self.generator = torch.Generator(device).manual_seed(
            self.random.getrandbits(32) if self.random else 0
        )

    def pick(self, name, usual, *others):
        if name not in self.fixed:
            self.fixed[name] = self.random.choice((usual, *others)) if self.random else usual
        return self.fixed[name]

    def flag(self, name, usual=False):
        return self.pick(name, usual, not usual)

    @property
    def tokens(self):
        return self.pick("tokens", 37, 1, 3, 16, 67, 130)

    @property
    def hidden(self):
        return self.pick("hidden", 256, 2, 50, 192, 328, 1280)

    @property
    def streams(self):
        return self.pick("streams", 4, 4, 1, 2, 3)

    @property
    def dtype(self):
        return self.pick("dtype", BF16, F32)

    @property
    def scale_options(self):
        return self.pick("scales", *SCALE_OPTIONS)

    def normal(self, *shape, dtype=F32):
        return torch.randn(shape, device=self.device, generator=self.generator).to(dtype)

    def positive(self, *shape):
        return self.normal(*shape).abs() + 0.25

    def integers(self, low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, device=self.device, generator=self.generator, dtype=dtype)

    def mask(self, name, usual=False):
        return self.integers(0, 2, self.tokens).bool() if self.flag(name, usual) else None

    def rows(self, *shape, dtype=BF16):
        """A tensor whose rows may lie apart, and off the alignment that vectors need."""
        before, after = self.pick("margins", (0, 0), (0, 0), (16, 16), (1, 2))
        return self.normal(*shape[:-1], before + shape[-1] + after, dtype=dtype)[
            ..., before : before + shape[-1]
        ]

    def matrix(self):
        return self.rows(self.tokens, self.hidden, dtype=self.dtype)

    def quantized(self, fmt, block, width=None, options=None):
        col_major, rounds, packed = options or self.pick("given_scales", *SCALE_OPTIONS)
        x = self.normal(self.tokens, width or self.hidden)
        return ref.cast(x, fmt, block, None, None, rounds, col_major, packed)


def call(*names):
    def register(build):
        for name in names:
            CALLS[name] = (lambda d, name=name: build(d, name)) if len(names) > 1 else build
        return build

    return register


def overwrite(targets, values):
    for target, value in zip(targets, values, strict=True):
        target.copy_(value.reshape(target.shape))


def gradients(function, inputs, grads):
    return torch.func.vjp(function, *inputs)[1](grads)
