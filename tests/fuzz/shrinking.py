"""Makes a failing program smaller. A candidate that the interpreter rejects is no longer valid."""

import ast
import time


def _statement_edits(tree):
    for node in list(ast.walk(tree.body[-1].body[0])):
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            for stmt in block[::-1] if isinstance(block, list) else ():
                if isinstance(node, ast.While) and stmt is block[-1]:
                    continue
                for replacement in ([], *([stmt.body] if isinstance(stmt, ast.If | ast.For) else [])):
                    if stmt in block:
                        position = block.index(stmt)
                        yield block, [*block[:position], *replacement, *block[position + 1 :]]


def _value_edits(tree):
    """Each replaces the value of an assignment by one of its operands."""
    for stmt in [node for node in ast.walk(tree.body[-1]) if isinstance(node, ast.Assign | ast.AugAssign)]:
        for part in ast.walk(stmt.value):
            if (
                part is not stmt.value
                and isinstance(part, ast.Subscript | ast.Call)
                and part in ast.walk(stmt.value)
            ):
                yield stmt, part


def _without_unused_parameters(tree):
    function, arguments = tree.body[-1], tree.body[1].value
    used = {node.id for node in ast.walk(function.body[0]) if isinstance(node, ast.Name)}
    used |= {spec.value for spec in arguments.values if isinstance(spec, ast.Constant)}
    function.args.args = [arg for arg in function.args.args if arg.arg in used]
    kept = [pair for pair in zip(arguments.keys, arguments.values, strict=True) if pair[0].value in used]
    arguments.keys, arguments.values = [key for key, _ in kept], [spec for _, spec in kept]
    return ast.unparse(tree) + "\n"


def shrink(source, still_fails, seconds=30):
    tree, deadline, progress = ast.parse(source), time.monotonic() + seconds, True

    def is_kept():
        return time.monotonic() < deadline and still_fails(ast.unparse(tree) + "\n")

    while progress:
        progress = False
        for block, edited in _statement_edits(tree):
            before, block[:] = list(block), edited
            if is_kept():
                progress = True
            else:
                block[:] = before
        for stmt, part in _value_edits(tree):
            before, stmt.value = stmt.value, part
            if is_kept():
                progress = True
            else:
                stmt.value = before
    return _without_unused_parameters(tree)
