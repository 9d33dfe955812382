"""IR as script text, which parses back to an equal function or module."""

import base64
import json
import keyword
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from zellige.graph import dims, nodes, types, walk
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, Call, Expr, Function, Var

CONSTANTS = "relax.expr.Constant"
_RESERVED = frozenset({*keyword.kwlist, "R", "T", "I", "Module", "cls", "metadata", "__debug__"})
_INDENT = "    "


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


def _is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _parenthesised(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class _Names:
    def __init__(self) -> None:
        self.given: dict[Any, str] = {}
        self._taken = set(_RESERVED)
        self._last_suffix: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]", "_", hint) or "v"
        name = stem = "_" * stem[0].isdigit() + stem
        while name in self._taken:
            self._last_suffix[stem] = self._last_suffix.get(stem, 0) + 1
            name = f"{stem}_{self._last_suffix[stem]}"
        self._taken.add(name)
        return name

    def __call__(self, node: Any) -> str:
        if node not in self.given:
            self.given[node] = self.fresh(node.name)
        return self.given[node]


class Printer:
    """`constants` collects the arrays that the text names as `metadata[...]`, with their numbers."""

    def __init__(self, module: IRModule | None = None) -> None:
        self.module = module
        self.lines: list[str] = []
        self.prefixes = {"R"}
        self.constants: dict[nodes.Constant, int] = {}
        self.names = _Names()
        self._type_texts: dict[types.StructInfo, str] = {}

    def write(self, depth: int, text: str) -> None:
        self.lines.append(_INDENT * depth + text)

    def dim(self, dim: dims.Dim) -> str:
        if not isinstance(dim, int):
            self.prefixes.add("T")
        return dims.show(dim, self.names)

    def type(self, type_: types.StructInfo) -> str:
        if type_ not in self._type_texts:
            self._type_texts[type_] = type_.text(self.dim)
        return self._type_texts[type_]

    def signature_type(self, type_: types.StructInfo) -> str:
        return type_.text(lambda dim: self.dim(dim) if isinstance(dim, int) else f'"{self.dim(dim)}"')

    def literal(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self.literal, value))}]"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{_quote(key)}: {self.literal(value[key])}' for key in sorted(value))}}}"
        if isinstance(value, float) and not math.isfinite(value):
            self.prefixes.add("T")
            return f'T.float64("{value}")'
        if isinstance(value, Expr):
            return self.expr(value)
        if isinstance(value, dims.Symbolic):
            return self.dim(value)
        return _quote(value) if isinstance(value, str) else repr(value)

    def expr(self, expr: Any) -> str:
        match expr:
            case Var():
                return self.names(expr)
            case Call():
                return self.call(expr)
            case nodes.Tuple():
                return _parenthesised([*map(self.expr, expr.fields)]) if expr.fields else "R.tuple()"
            case nodes.TupleGetItem():
                whole = self.expr(expr.tuple_value)
                is_inline = isinstance(expr.tuple_value, nodes.Tuple)
                return f"R.TupleGetItem({whole}, {expr.index})" if is_inline else f"{whole}[{expr.index}]"
            case nodes.Constant() if expr.array.ndim == 0:
                dtype = expr.struct_info.dtype
                value = float(expr.array) if types.is_float(dtype) else expr.array.item()
                return f'R.const({self.literal(value)}, "{dtype}")'
            case nodes.Constant():
                return f'metadata["{CONSTANTS}"][{self.constants.setdefault(expr, len(self.constants))}]'
            case nodes.PrimValue():
                return f"R.prim_value({self.literal(expr.value)})"
            case nodes.ShapeExpr():
                return f"R.shape({self.literal(expr.dims)})"
            case nodes.StringImm():
                return f"R.str({_quote(expr.value)})"
            case nodes.ExternFunc():
                return f"R.ExternFunc({_quote(expr.global_symbol)})"
            case nodes.PrimFunc():
                return f"R.kernel({_quote(expr.name)}, {_quote(expr.digest)})"
            case nodes.GlobalVar() if self.module is None or expr not in self.module:
                return f"R.global_var({_quote(expr.name)})"
            case nodes.GlobalVar():
                is_plain = _is_identifier(expr.name) and not expr.name.startswith("_")
                return f"cls.{expr.name}" if is_plain else f"cls[{_quote(expr.name)}]"
            case nodes.Op():
                return f"R.{expr.name.removeprefix('relax.')}"
        return f"<{type(expr).__name__}>"

    def call(self, call: Call) -> str:
        is_packed = isinstance(call.op, nodes.ExternFunc)
        callee = "R.call_packed" if is_packed else self.expr(call.op)
        args = walk.operands(call) if is_packed else call.args
        parts = [self.expr(arg) for arg in args]
        if callee.endswith("_packed") and isinstance(args[0], nodes.ExternFunc):
            parts[0] = _quote(args[0].global_symbol)
        parts += (f"{key}={self.literal(value)}" for key, value in call.attrs.items())
        if isinstance(call.op, nodes.Op) and call.op.fills_results:
            (result,) = call.sinfo_args
            is_tuple = isinstance(result, types.TupleStructInfo) and len(result.fields) > 1
            text = f"[{', '.join(map(self.type, result.fields))}]" if is_tuple else self.type(result)  # type: ignore[attr-defined]
            parts[2 : len(args)] = [f"out_sinfo={text}", *(f"tir_vars={x}" for x in parts[2 : len(args)])]
        elif call.sinfo_args:
            parts.append(f"sinfo_args={_parenthesised([self.type(each) for each in call.sinfo_args])}")
        return f"{callee}({', '.join(parts)})"

    def statements(self, parts: Iterable[Any], depth: int) -> None:
        for node in parts:
            match node:
                case Binding():
                    self.binding(node, depth)
                case nodes.DataflowBlock():
                    self.write(depth, "with R.dataflow():")
                    self.statements(node.bindings, depth + 1)
                    outputs = (b.var for b in node.bindings if not isinstance(b.var, nodes.DataflowVar))
                    self.write(depth + 1, f"R.output({', '.join(map(self.names, outputs))})")
                case nodes.BindingBlock() | nodes.SeqExpr():
                    self.statements(walk.children(node), depth)
                case nodes.If():
                    self.conditional(node, "result", depth)
                case Function():
                    self.function(node, node.attrs.get("global_symbol", "main"), depth)
                case nodes.PrimFunc(source=str()):
                    self.kernel(node, node.name, depth)
                case IRModule():
                    self.whole_module(node)
                case _:
                    self.write(depth, self.expr(node))

    def binding(self, binding: Binding, depth: int) -> None:
        var, value = binding.var, binding.value
        if isinstance(value, Function):
            self.function(value, self.names(var), depth, is_nested=True)
        elif isinstance(value, nodes.If):
            if var.struct_info != value.struct_info:
                self.write(depth, f"{self.names(var)}: {self.type(var.struct_info)}")
            self.conditional(value, self.names(var), depth)
        else:
            name, text = self.names(var), self.expr(value)
            if isinstance(binding, nodes.MatchCast):
                text = f"R.match_cast({text}, {self.type(binding.struct_info)})"
            elif isinstance(value, nodes.Tuple) and len(value.fields) > 1:
                text = text[1:-1]
            annotation = "" if var.struct_info is None else f": {self.type(var.struct_info)}"
            self.write(depth, f"{name}{annotation} = {text}")

    def conditional(self, choice: nodes.If, name: str, depth: int) -> None:
        headers = f"if {self.expr(choice.cond)}:", "else:"
        for header, branch in zip(headers, (choice.true_branch, choice.false_branch), strict=True):
            self.write(depth, header)
            is_plain = branch.blocks and type(branch.blocks[-1]) is nodes.BindingBlock
            last = branch.blocks[-1].bindings[-1] if is_plain else None
            if ends_in_result := last and last.var is branch.body and not isinstance(last.value, Function):
                self.names.given[branch.body] = name
            self.statements(branch.blocks, depth + 1)
            if not ends_in_result:
                self.write(depth + 1, f"{name} = {self.expr(branch.body)}")

    def header(self, decorator: str, options: list[str], name: str, depth: int) -> str:
        """Write the decorator, and return an identifier for the definition."""
        is_plain = _is_identifier(name)
        options = options if is_plain else [*options, f"name={_quote(name)}"]
        self.write(depth, f"@{decorator}({', '.join(options)})" if options else f"@{decorator}")
        return name if is_plain else _Names().fresh(name)

    def function(self, function: Function, name: str, depth: int, is_nested: bool = False) -> None:
        attrs = dict(function.attrs)
        is_private = "global_symbol" not in attrs
        if attrs.get("global_symbol") == name and not is_nested:
            del attrs["global_symbol"]
        options = ["pure=False"] * (not function.is_pure) + ["private=True"] * (is_private and not is_nested)
        identifier = self.header("R.function", options, name, depth)
        params = ", ".join(f"{self.names(p)}: {self.signature_type(p.struct_info)}" for p in function.params)
        self.write(depth, f"def {identifier}({params}) -> {self.signature_type(function.ret_struct_info)}:")
        parts = [] if is_nested else list(walk.descendants(function))
        for symbol in dict.fromkeys(symbol for node in parts for symbol in walk.symbols_used(node)):
            self.write(depth + 1, f"{self.dim(symbol)} = T.int64()")
        if attrs:
            self.write(depth + 1, f"R.func_attr({self.literal(attrs)})")
        if self.module is not None and any(isinstance(node, nodes.GlobalVar) for node in parts):
            self.write(depth + 1, "cls = Module")
        self.statements(function.body.blocks, depth + 1)
        self.write(depth + 1, f"return {self.expr(function.body.body)}")

    def kernel(self, kernel: nodes.PrimFunc, name: str, depth: int) -> None:
        if kernel.source is None:
            text = self.expr(kernel)
            if not _is_identifier(name):
                name, text = _Names().fresh(name), f"{text[:-1]}, member={_quote(name)})"
            self.write(depth, f"{name} = {text}")
            return
        self.prefixes.add("T")
        identifier = self.header("T.prim_func", ["private=True"] * kernel.is_private, name, depth)
        for line in f"def {identifier}{kernel.source}".splitlines():
            self.write(depth, line)

    def whole_module(self, module: IRModule) -> None:
        self.prefixes.add("I")
        self.lines += "@I.ir_module", "class Module:"
        if module.attrs:
            self.write(1, f"I.module_attrs({self.literal(module.attrs)})")
        members = sorted(module.items(), key=lambda item: (isinstance(item[1], Function), item[0]))
        for position, (name, member) in enumerate(members):
            self.lines += [""] * bool(position)
            self.names, self._type_texts = _Names(), {}
            (self.function if isinstance(member, Function) else self.kernel)(member, name, 1)
        if not members:
            self.write(1, "pass")

    def text(self, node: Any, show_meta: bool = False) -> str:
        self.statements([node], 0)
        if not isinstance(node, IRModule | Function):
            return "\n".join(self.lines)
        if show_meta and self.constants:
            self.prefixes.add("I")
            arrays = ", ".join(map(_array_text, self.constants))
            self.lines[:0] = f'metadata = {{"{CONSTANTS}": [{arrays}]}}', ""
        elif self.constants:
            self.lines += "", "# Metadata omitted. Use show_meta=True in script() method to show it."
        used = [pair for pair in (("ir", "I"), ("tir", "T"), ("relax", "R")) if pair[1] in self.prefixes]
        return "\n".join([*(f"# from tvm.script import {a} as {b}" for a, b in used), "", *self.lines])


def _array_text(constant: nodes.Constant) -> str:
    data = base64.b64encode(constant.array.tobytes()).decode()
    return f'I.array("{constant.struct_info.dtype}", {constant.array.shape}, "{data}")'


def to_script(node: Any, show_meta: bool = False) -> str:
    return Printer(node if isinstance(node, IRModule) else None).text(node, show_meta)
