"""`DataflowBlockRewrite`: changing one block by hand, a binding at a time."""

from collections.abc import Callable
from typing import Any

from zellige.graph import analysis, builder, types, walk
from zellige.graph.errors import GraphError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, BindingBlock, DataflowBlock, Function, SeqExpr, Var, as_expr


class DataflowBlockRewrite:
    """Edits of the block `dfb` of the function `root_fn`. The originals stay as they are."""

    def __init__(self, dfb: DataflowBlock, root_fn: Function) -> None:
        self._original = self._function = root_fn
        self._blocks, self._names = list(root_fn.body.blocks), builder.Names()
        if dfb not in self._blocks:
            raise GraphError("the block must be one of root_fn.body.blocks")
        self._index = self._blocks.index(dfb)

    def _edit(self, change: Callable[[Binding], Binding | None], result: Any = None) -> None:
        self._blocks = [type(block)(filter(None, map(change, block.bindings))) for block in self._blocks]
        filled = [block for block in self._blocks if block.bindings]
        self._function = self._function.with_body(SeqExpr(filled, result or self._function.body.body))

    def add(self, expr: Any, name: str | None = None, is_dfvar: bool = False) -> None:
        """Bind `expr` at the end of the block."""
        scope = builder.Blocks(self._names, is_dataflow=True)
        scope.bind(as_expr(expr), name or "", is_output=not is_dfvar)
        self._blocks[self._index] = DataflowBlock([*self.mutated_dfb().bindings, *scope.bindings])
        self._edit(lambda binding: binding)

    def replace_all_uses(self, old_var: Var, new_var: Var) -> None:
        if missing := {old_var, new_var} - set(analysis.all_vars(self._function)):
            raise GraphError(f"the function has no variable {missing.pop()}")
        if types.fits(new_var.ty, old_var.ty) is False:
            message = f"{new_var}, a {new_var.ty}, cannot stand for {old_var}, a {old_var.ty}"
            raise GraphError(message, hint="a graph.Mutator may change a type")
        result = walk.substitute(self._function.body.body, renamed := {old_var: new_var})
        self._edit(lambda b: walk.rebind(b, b.var, walk.substitute(b.value, renamed)), result)

    def remove_unused(self, var: Var, allow_undef: bool = False) -> None:
        if var in set(walk.reads(self._function)):
            raise GraphError(f"{var} cannot be removed: it is still read")
        if any(binding.var is var for binding in self._function.body.bindings):
            self._edit(lambda binding: None if binding.var is var else binding)
        elif not allow_undef:
            raise GraphError(f"the function does not bind {var}")

    def remove_all_unused(self) -> None:
        kept = {binding.var: binding for binding in analysis.remove_all_unused(self._function.body).bindings}
        self._edit(lambda binding: kept.get(binding.var))

    def mutated_dfb(self) -> BindingBlock:
        return self._blocks[self._index]

    def mutated_root_fn(self) -> Function:
        return self._function

    def mutate_irmodule(self, irmodule: IRModule) -> IRModule:
        return irmodule.map_functions(lambda each: self._function if each is self._original else each)
