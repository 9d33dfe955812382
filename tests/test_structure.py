"""Rules about the shape of the source that the layers in pyproject.toml cannot say."""

import ast
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

import zellige

SOURCE = Path(zellige.__file__).parent
LONGEST_CYCLE = 7
ONE_MEANING = ("Layout", "Memory", "Operand", "Plan", "Scope", "Target")


@pytest.fixture(scope="module")
def imports():
    """What each module imports, inside functions too. A package's `__init__` counts as any other file.

    An import under TYPE_CHECKING never runs, and is left out. Those of `graph.ops.deferred` stand for
    imports that do.
    """
    running = grimp.build_graph("zellige", exclude_type_checking_imports=True, cache_dir=None)
    found = {module: running.find_modules_directly_imported_by(module) for module in running.modules}
    deferred = "zellige.graph.ops.deferred"
    found[deferred] = grimp.build_graph("zellige", cache_dir=None).find_modules_directly_imported_by(deferred)
    return found


def cycles(imports):
    """The largest sets of modules of which each leads to all the others."""
    reached = {}
    for module in imports:
        reached[module], fresh = set(), {module}
        while fresh:
            reached[module] |= fresh
            fresh = {each for other in fresh for each in imports[other]} - reached[module]
    groups = {tuple(sorted(other for other in reached[each] if each in reached[other])) for each in imports}
    return sorted(group for group in groups if len(group) > 1)


def test_cycles_that_share_a_file_count_as_one():
    imports = {"a": {"b"}, "b": {"a", "c"}, "c": {"b", "d"}, "d": {"e"}, "e": {"d"}, "f": {"a"}}
    assert cycles(imports) == [("a", "b", "c"), ("d", "e")]


def test_no_import_cycle_is_long(imports):
    assert [cycle for cycle in cycles(imports) if len(cycle) > LONGEST_CYCLE] == []


def imported_paths(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_graph_imports_nothing_private_from_kernels():
    imported = [
        (path.name, name) for path in (SOURCE / "graph").rglob("*.py") for name in imported_paths(path)
    ]
    assert [
        (file, name) for file, name in imported if name.startswith("zellige.kernels") and "._" in name
    ] == []


def definitions(tree):
    """The classes and the type aliases. A second name for a class defines nothing."""
    yield from (node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and not isinstance(
            node.value, ast.Name | ast.Attribute
        ):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (target.id for target in targets if isinstance(target, ast.Name))


def test_each_central_name_is_defined_once():
    places = defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for name in definitions(ast.parse(path.read_text("utf-8"))):
            places[name].append(path.relative_to(SOURCE).as_posix())
    assert {name: places[name] for name in ONE_MEANING if len(places[name]) != 1} == {}
