"""Runs a program in eager mode and compiled, and compares all that a caller could see."""

import contextlib
import warnings
from typing import NamedTuple

import torch
from torch.autograd import forward_ad

ACCEPTED = "accepted what eager mode rejects"
REFUSED_BY_TORCH = "torch's own tracer refuses it"
"""No failure of ours: the backend `aot_eager` raises as well."""
_CONTEXTS = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "tangent": forward_ad.dual_level}


class Failure(NamedTuple):
    kind: str
    detail: str


class _Draw:
    """Small multiples of a half, so that most arithmetic is exact."""

    def __init__(self, seed, mode, device, may_be_invalid):
        self.generator, self.mode, self.device = torch.Generator().manual_seed(seed), mode, device
        self.may_be_invalid, self.leaves = may_be_invalid, []

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def __call__(self, *shape, dtype=torch.float32):
        if not dtype.is_floating_point:
            return self.integers(0 if dtype == torch.uint8 else -9, 10, *shape).to(dtype)
        x = (self.integers(-8, 9, *shape) / 2).to(dtype)
        if self.mode == "tangent":
            return forward_ad.make_dual(x, self.integers(-2, 3, *shape).to(dtype))
        if self.mode in ("backward", "twice") and (not self.leaves or self.integers(0, 2)):
            self.leaves.append(x.requires_grad_())
            return x.clone()  # A leaf could not be written.
        return x

    def indices(self):
        at = self.integers(0, 4, 3)
        if self.integers(0, 3) == 0 and self.may_be_invalid:
            at[self.integers(0, 3)] = [-5, -1, 4, 2**32][self.integers(0, 4)]
        return at

    def statistics(self):
        return self.integers(-2, 3, 4).float(), self.integers(1, 4, 4).float()


def _apart(x):
    is_shared = x._base is not None and 0 not in x.stride()
    return x.new_empty_strided(x.shape, x.stride()).copy_(x) if is_shared else x


def _loss(tensors):
    followed = [x.float() for x in tensors if x.requires_grad]
    weights = (torch.arange(x.numel(), device=x.device).view(x.shape) % 3 + 1 for x in followed)
    return sum((x * weight).sum() for x, weight in zip(followed, weights, strict=True))


def _derivatives(mode, tensors, leaves):
    if mode == "tangent":
        tangents = [forward_ad.unpack_dual(x).tangent for x in tensors]
        return [
            torch.zeros_like(x) if t is None else t.clone() for x, t in zip(tensors, tangents, strict=True)
        ]
    if not leaves:
        return []
    options = {"allow_unused": True, "materialize_grads": True}
    first = torch.autograd.grad(_loss([*tensors, *leaves]), leaves, create_graph=mode == "twice", **options)
    return first if mode != "twice" else torch.autograd.grad(_loss([*first, *leaves]), leaves, **options)


def _raised(error):
    return f"{type(error).__name__}: {error}"[:600]


def _differs(found, expected, tolerance):
    scale = max([1, *(x.nan_to_num(0, 0, 0).abs().max().item() for x in expected if _has_floats(x))])
    try:
        for position, (a, b) in enumerate(zip(found, expected, strict=True)):
            atol = tolerance * scale * b.is_floating_point()
            torch.testing.assert_close({position: a}, {position: b}, rtol=0, atol=atol, equal_nan=True)
    except (AssertionError, ValueError) as error:
        return str(error)
    return None


def _has_floats(x):
    return x.is_floating_point() and x.numel() > 0


class Case:
    def __init__(self, source, device="cpu"):
        self.source, self.device, self.scope = source, device, {"torch": torch, "F": torch.nn.functional}
        exec(compile(source, "<program>", "exec"), self.scope)
        self.mode, self.program = self.scope["MODE"], self.scope["program"]

    @contextlib.contextmanager
    def _call(self, number, device):
        """The arguments of one of the calls, in its mode. Only the last may have invalid indices."""
        n, k = self.scope["CALLS"][number]
        with _CONTEXTS.get(self.mode, torch.enable_grad)():
            draw = _Draw(self.scope["SEED"] + number, self.mode, device, number > 0)
            tensors = self.scope["arguments"](draw, n)
            if number == 0 and self.scope["SEED"] % 2:  # They may then share memory only in the later call.
                tensors = [_apart(x) for x in tensors]
            torch.manual_seed(number)
            yield tensors, k, draw.leaves

    def locals(self):
        with self._call(0, "cpu") as (tensors, k, _):
            return self.program(*tensors, k)

    def observe(self, function, number, device):
        """What one call shows. An error takes the place of what it prevents."""
        with self._call(number, device) as (inputs, k, leaves):
            versions = [None if x.is_inference() else x._version for x in inputs]
            try:
                results = function(*inputs, k)
            except Exception as error:
                return {"results": _raised(error)}
            tensors = [*inputs, *results]
            used = tensors[:: 1 + number] if self.mode == "backward" else tensors  # The rest get no gradient.
            storages = [x.untyped_storage().data_ptr() if x.numel() else None for x in tensors]
            seen = {
                "results": [x.detach().clone() for x in results],
                "inputs": [x.detach().clone() for x in inputs],
                "aliases": [storages.index(each) for each in storages],
                "versions": {p for p, old in enumerate(versions) if old not in (None, _version(inputs[p]))},
            }
            try:
                return seen | {"derivatives": _derivatives(self.mode, used, leaves)}
            except Exception as error:
                return seen | {"derivatives": _raised(error)}

    def _compare(self, found, expected):
        tolerance = 4e-2 if "float16" in self.source else 1e-4
        for key, want in expected.items():
            got = found[key]
            if key == "derivatives" and (
                isinstance(want, str) or (self.mode == "twice" and type(got) is str)
            ):
                continue  # A second derivative may be refused, and eager mode may have overwritten its own.
            if isinstance(want, str):
                return None if isinstance(got, str) else Failure(ACCEPTED, want)
            if isinstance(got, str):
                return Failure("raised", got)
            if key in ("aliases", "versions"):
                if (got != want) if key == "aliases" else not want <= got:
                    return Failure(f"wrong {key}", f"{got}, expected {want}")
            elif difference := _differs(got, want, tolerance):
                return Failure(f"wrong {key}", difference)
        return None

    def _first_failure(self, backend):
        torch.compiler.reset()
        compiled = torch.compile(self.program, backend=backend, dynamic=self.scope["DYNAMIC"])
        for number in range(len(self.scope["CALLS"])):
            expected = self.observe(self.program, number, "cpu")
            if self.device != "cpu":
                if isinstance(expected["results"], str):
                    return None  # A failed assertion would end the GPU's context.
                expected = self.observe(self.program, number, self.device)
            if failure := self._compare(self.observe(compiled, number, self.device), expected):
                return failure
        return None

    def check(self):
        """How the compiled program first departs from eager mode, or None."""
        with warnings.catch_warnings(action="ignore"):
            failure = self._first_failure("zellige")
            if failure and failure.kind == "raised" and (theirs := self._first_failure("aot_eager")):
                return Failure(REFUSED_BY_TORCH, theirs.detail) if theirs.kind == "raised" else failure
        return failure


def _version(x):
    return None if x.is_inference() else x._version
