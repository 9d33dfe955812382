"""Writes the pages of this folder from the docstrings: `python docs/reference/generate.py`.

The names are those of tests/public_api.txt. The text must not depend on the version of Python or of torch,
so it leaves out annotations, the defaults that are objects, and docstrings that either of those wrote.
"""

import enum
import inspect
import operator
import re
import textwrap
from pathlib import Path

import torch

import zellige

FOLDER = Path(__file__).parent
PINNED = FOLDER.parent.parent / "tests" / "public_api.txt"
NOTICE = "<!-- Written by generate.py. Edit the docstrings, not this page. -->"
LITERALS = (type(None), bool, int, float, str, torch.dtype)


class Text(str):
    """A default that a signature shows as it stands."""

    __repr__ = str.__str__


def default_text(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    items = value if type(value) is tuple else [value]
    return repr(value) if all(type(item) in LITERALS for item in items) else "..."


def signature(function):
    def plain(each):
        default = each.empty if each.default is each.empty else Text(default_text(each.default))
        return each.replace(annotation=each.empty, default=default)

    given = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in given if each.name != "self"]))


def docstring(value):
    """What we wrote about a module, a class, a function or a property, as Markdown."""
    value = getattr(value, "fget", None) or getattr(value, "func", value)  # A property, or a partial.
    if not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)):
        return ""
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    text = inspect.cleandoc(value.__doc__ or "").strip()
    is_automatic = text.partition("(")[0] == value.__name__  # A dataclass without one gets its signature.
    if is_automatic or not home.startswith("zellige"):
        return ""
    return re.sub(r"(`[^`]*`|^    .*)|[<*]", lambda found: found[1] or f"\\{found[0]}", text, flags=re.M)


def resolve(path):
    return operator.attrgetter(path.removeprefix("zellige."))(zellige) if path != "zellige" else zellige


def owner_of(path):
    return path.rpartition(".")[0]


def is_member(path):
    return inspect.isclass(resolve(owner_of(path)))


def public_names():
    """Each name's path, with the rest of its line: its parameters, or an exception's bases."""
    names = {}
    for path, rest in re.findall(r"^([\w.]+)(.*)", PINNED.read_text("utf-8"), re.MULTILINE):
        if isinstance(resolve(path), enum.Enum):  # An enumeration is pinned by its members alone.
            names.setdefault(owner_of(path), "")
        names[path] = rest
    return names


def aliases(paths):
    """For each further path to a function or a class, the one that ends in the name it was defined with."""
    values = {path: resolve(path) for path in paths if not is_member(path)}
    defined = {
        path: each for path, each in values.items() if inspect.isclass(each) or inspect.isroutine(each)
    }
    originals = {}
    for path in sorted(defined, key=lambda path: not path.endswith(f".{defined[path].__name__}")):
        originals.setdefault(defined[path], path)
    return {path: originals[each] for path, each in defined.items() if originals[each] != path}


def entry(path, rest, original):
    """A name as an item of a list. `original` is the path under which it is described, if that is another."""
    value = resolve(path)
    if rest.startswith("("):
        rest = signature(value.__init__ if inspect.isclass(value) else value)
    text = f"The same as `{original}`." if original else docstring(value)
    item = f"- **`{path.rpartition('.')[2]}`**" + (f"`{rest}`" if rest else "")
    item += f"\n\n{textwrap.indent(text, '  ')}" if text else ""
    return textwrap.indent(item, "  " * is_member(path))


def pages():
    """The text of each package's page, by the name of its file."""
    names, sections, parts = public_names(), {}, {}
    originals = aliases(names)
    for path, rest in names.items():
        if owner_of(path) not in originals:
            module = owner_of(owner_of(path)) if is_member(path) else owner_of(path)
            sections.setdefault(module, []).append(entry(path, rest, originals.get(path)))
    for module, entries in sorted(sections.items()):
        package = module.partition(".")[0]
        title = module if package == "zellige" else f"zellige.{module}"
        heading = f"{'#' if module == package else '##'} `{title}`"
        parts.setdefault(f"{package}.md", [NOTICE]).extend([heading, docstring(resolve(module)), *entries])
    return {file: "\n\n".join(filter(None, each)) + "\n" for file, each in parts.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, "utf-8")
