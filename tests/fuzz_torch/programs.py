"""Writes a random program. Each statement is tried in eager mode first, which tells its shape and aliases."""

import random
import re
import warnings

import torch
from fuzz_torch.running import Case
from fuzz_torch.statements import INEXACT, KINDS, NUMBERS, WEIGHTS

MODES = ("no_grad", "inference", "backward", "twice", "tangent")
_MODE_WEIGHTS = (12, 3, 4, 0.5, 0.5)
_EXACT_BITS = {torch.bfloat16: 8, torch.float16: 11}
_INPUT_BITS = 5
_TRIES = 60


def _storage(tensor):
    return tensor.untyped_storage()._cdata


class _Writer:
    def __init__(self, rng, mode):
        self.rng, self.lines, self.returned = rng, [], []
        mode, n = mode or rng.choices(MODES, _MODE_WEIGHTS)[0], rng.choice([3, 4, 5])
        dynamic = rng.choices([False, True, None], (16, 3, 1))[0]
        later = (n, 3) if dynamic is False else (rng.choice([4, 6, 9]), rng.choice([5, 5, -2, 2**31 + 5]))
        floats = rng.choices(NUMBERS["float"], (12, 1, 1, 1))[0]
        first = rng.choice(["draw(n, 4)"] * 3 + ["draw(4, n).t()", "draw(n, 8)[:, ::2]"])
        second = rng.choice([f"draw(n, 4, dtype={floats})"] * 4 + ["draw(4)", "draw(4)", "a[0]", "a"])
        self.head = [
            f"MODE, DYNAMIC, CALLS = {mode!r}, {dynamic}, {[(n, 3), later]}",
            f"SEED = {rng.randrange(10**6)}",
            "def arguments(draw, n):",
            f"    a = {first}",
            f"    b, c = {second}, draw(n, 4, dtype={rng.choice(NUMBERS['integer'])})",
            "    return a, b, c, draw.indices(), *draw.statistics()",
            "def program(a, b, c, at, mean, variance, k):",
            "    n, device, out = a.shape[0], a.device, []",
        ]
        self.tensors = self.run([])
        self.bits = dict.fromkeys(self.tensors, _INPUT_BITS)
        self.frozen = set()
        """The names whose memory is not to be written."""

    def source(self, lines, last="return out"):
        return "\n".join([*self.head, *(f"    {line}" for line in (*lines, last))]) + "\n"

    def run(self, lines):
        found = Case(self.source(lines, "return locals()")).locals()
        return {name: x for name, x in found.items() if re.fullmatch(r"[abc]|v\d+", name)}

    def aliases(self, name):
        return [other for other, x in self.tensors.items() if _storage(x) == _storage(self.tensors[name])]

    def fits(self, name, letter, chosen):
        x, bits = self.tensors[name], self.bits[name]
        is_tame = bits <= 12 or (x.is_floating_point() and letter != "e")
        if letter == "i":
            return not x.is_floating_point() and x.dtype != torch.bool
        if letter == "w":
            return is_tame and 0 not in x.stride() and self.frozen.isdisjoint(self.aliases(name))
        if letter == "o":
            is_convertible = bits <= 12 or self.tensors[chosen["w"]].is_floating_point()
            return is_tame and is_convertible and name not in self.aliases(chosen["w"])
        return is_tame and (letter != "f" or x.is_floating_point())

    def fill(self, form):
        chosen = {}
        for hole in sorted(set(re.findall(r"{(\w+)}", form.text)), key=lambda hole: (hole != "w", hole)):
            if hole in NUMBERS or hole == "at":
                chosen[hole] = self.rng.choice(NUMBERS.get(hole, ["at", "at", "at.flip(0)", "(3 - at)"]))
            elif names := [name for name in self.tensors if self.fits(name, hole[0], chosen)]:
                chosen[hole] = self.rng.choices(names, range(2, len(names) + 2))[0]
            else:
                return None
        return chosen

    def add(self, kind):
        """Whether the program can go on. It ends with a statement that eager mode rejects."""
        for _ in range(_TRIES):
            form, name = self.rng.choice(KINDS[kind]), f"v{len(self.lines)}"
            if (chosen := self.fill(form)) is None:
                continue
            text = form.text.format(**chosen)
            is_value = not re.search(r" \+?= |_foreach", text)
            line = f"{name} = {text}" if is_value else text
            try:
                self.tensors = self.run([*self.lines, line])
            except Exception:
                if self.rng.random() > (0.15 if form.checks else 0.01):
                    continue
                self.lines.append(line)
                if is_value or form.checks:
                    self.lines.append(f"out.append({name if is_value else chosen['w']})")
                return False
            self.lines.append(line)
            self.note(form, chosen, name if is_value else chosen["w"])
            return True
        return True

    def note(self, form, chosen, name):
        widths = [self.bits[chosen[hole]] for hole in chosen if hole not in NUMBERS and hole != "at"] or [0]
        bits = (
            sum(widths) + max(widths) * (len(widths) == 1) if form.grows is None else max(widths) + form.grows
        )
        x = self.tensors[name]
        if x.dtype in (torch.uint8, torch.bool):  # Small negative numbers wrap.
            bits = 8 if x.dtype == torch.uint8 else 1
        if bits > _EXACT_BITS.get(x.dtype, INEXACT):
            bits = INEXACT
        for alias in self.aliases(name):
            self.bits[alias] = max(bits, self.bits.get(alias, 0))
        if form.checks or "mean[" in form.text:
            self.frozen.add(name)
        if form.checks:
            self.returned.append(name)


def generate(seed, first=None, mode=None):
    """The source of a program, with its arguments and the way to call it. `first` names a kind."""
    rng = random.Random(seed)
    with warnings.catch_warnings(action="ignore"):
        writer = _Writer(rng, mode)
        kinds = rng.choices(list(KINDS), [WEIGHTS.get(kind, 2) for kind in KINDS], k=rng.randint(3, 8))
        all(map(writer.add, [first or kinds[0], *kinds[1:]]))
    made = [name for name in writer.tensors if name.startswith("v")]
    returned = {*writer.returned, *made[-1:], *(name for name in made if rng.random() < 0.3)}
    return writer.source([*writer.lines, *(f"out.append({name})" for name in sorted(returned))])
