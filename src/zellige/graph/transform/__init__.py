"""The passes. Each of these names makes one, which maps a module to a changed copy. See docs/passes.md."""

# ruff: noqa: F401
from zellige.graph.pipelines import ApplyPassToFunction
from zellige.graph.rewrite.composites import FuseOpsByPattern
from zellige.graph.transform.bindings import (
    CanonicalizeBindings, ConvertToDataflow, EliminateCommonSubexpr, FoldConstant, Normalize, ToNonDataflow,
    TopologicalSort,
)  # fmt: skip
from zellige.graph.transform.functions import (
    BindParams, BindSymbolicVars, DeadCodeElimination, InlinePrivateFunctions, RemoveUnusedOutputs,
    RemoveUnusedParameters,
)  # fmt: skip
from zellige.graph.transform.kernels import CallKernels, MergeCompositeFunctions
from zellige.graph.transform.matmuls import (
    AdjustMatmulOrder, CombineParallelMatmul, ExpandMatmulOfSum, ReorderPermuteDimsAfterConcat,
    ReorderTakeAfterMatmul,
)  # fmt: skip

__all__ = [name for name in dir() if name[0].isupper()]
