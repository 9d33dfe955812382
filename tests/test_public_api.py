"""The public surface is what `public_api.txt` lists. `python tests/test_public_api.py` writes it anew.

A line may be added, or gain an optional parameter at its end. Any other change breaks somebody's program.
"""

import argparse
import enum
import inspect
import re
from pathlib import Path

import pytest

import zellige
from zellige import cli

PINNED = Path(__file__).with_name("public_api.txt")
DOCS = Path(__file__).parent.parent / "docs"
PACKAGES = (
    "autotuner", "compat", "errors", "export", "graph", "kernels", "language", "profiler", "testing",
    "torch_backend",
)  # fmt: skip
LITERALS = (type(None), bool, int, float, str)

PRIVATE_CONSTRUCTORS = {
    "Executable", "Fallback", "JITFunction", "JITKernel", "PatternMatchingRewriter", "PrimFunc", "Report",
    "Value",
}  # fmt: skip
PRIVATE_MEMBERS = {
    "Constant": "digest",
    "DType": "define",
    "Executable": "fused_groups",
    "Fragment": "thread_of",
    "Function": "with_body",
    "IRModule": "graph_functions unused_name",
    "Kernel": "bound_to_one_index",
    "PatternContext": "record",
    "Symbol": "expr",
    "Tensor": "array buffer",
    "Value": "element is_constant scalar",
}


def parameters(function):
    def plain(parameter):
        is_shown = parameter.default is parameter.empty or type(parameter.default) in LITERALS
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_shown else ...)

    given = inspect.signature(function).parameters.values()
    signature = inspect.Signature([plain(each) for each in given if each.name != "self"])
    return str(signature).replace("Ellipsis", "...")


def class_lines(name, cls, neighbours):
    """What a class inherits from one of its public `neighbours` is listed there."""
    if issubclass(cls, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in cls.__bases__)}"
        return
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member}" for member in cls.__members__)
        return
    bases = [base for base in cls.__mro__ if base.__module__.startswith("zellige")]
    is_made = any("__init__" in vars(base) for base in bases) and cls.__name__ not in PRIVATE_CONSTRUCTORS
    yield name + (parameters(cls.__init__) if is_made else "")
    inherited = {member for base in cls.__mro__[1:] if base in neighbours for member in dir(base)}
    ours = {member for base in bases for member in vars(base)}
    private = " ".join(PRIVATE_MEMBERS.get(base.__name__, "") for base in bases).split()
    for member in sorted(ours - inherited - {*private}):
        if member[0] != "_" or member == "__call__":
            value = getattr(cls, member)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{member}{parameters(value) if is_method else ''}"


def module_lines(prefix, module):
    members = {name: getattr(module, name) for name in sorted(module.__all__)}
    classes = [value for value in members.values() if inspect.isclass(value)]
    for name, value in ((f"{prefix}.{name}", value) for name, value in members.items()):
        if inspect.isclass(value):
            yield from class_lines(name, value, classes)
        elif inspect.ismodule(value) or "__all__" in getattr(value, "__dict__", ()):
            yield from module_lines(name, value)
        else:
            yield name + (parameters(value) if inspect.isfunction(inspect.unwrap(value)) else "")


def command_lines():
    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, command in sorted(commands.choices.items()):
        yield f"$ zellige {name}"
        for action in command._actions[1:]:
            choices = f" {'|'.join(action.choices)}" if action.choices else ""
            yield f"$ zellige {name} {' '.join(action.option_strings) or action.dest}{choices}"


def variables():
    sources = "".join(path.read_text("utf-8") for path in Path(zellige.__file__).parent.rglob("*.py"))
    return sorted(set(re.findall(r'environ\.get\("(ZELLIGE_\w+)"', sources)))


def surface():
    lines = list(module_lines("zellige", zellige))
    for package in PACKAGES:
        lines += module_lines(package, getattr(zellige, package))
    return [*lines, *command_lines(), *(f"${name}" for name in variables())]


def test_the_public_surface_is_the_pinned_one():
    found, pinned = set(surface()), set(PINNED.read_text("utf-8").splitlines())
    assert sorted(pinned - found) == [], "these were removed or changed"
    assert sorted(found - pinned) == [], "these are new: pin them, or make them private"


def test_the_manual_names_every_package_flag_and_variable():
    manual = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    flags = [word for line in command_lines() for word in line.split() if word.startswith("-")]
    wanted = [*(f"`zellige.{package}`" for package in PACKAGES), *zellige.__all__, *flags, *variables()]
    assert [word for word in wanted if word not in manual] == []


def test_a_flag_cannot_be_abbreviated(capsys):
    """Or each new flag would break the abbreviations of an old one."""
    with pytest.raises(SystemExit):
        cli.main(["demo", "--dev", "cpu"])
    assert "unrecognized arguments" in capsys.readouterr().err


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
