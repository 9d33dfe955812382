"""`tvm.relax.transform`."""

import functools
import re
from typing import Any

from zellige.compat.aliases import missing_names
from zellige.errors import UnsupportedError
from zellige.graph.dpl import is_op
from zellige.graph.nodes import Call
from zellige.graph.pipelines import (
    ApplyPassToFunction, FunctionPass, ModulePass, Pass, dataflowblock_pass, function_pass,
)  # fmt: skip
from zellige.graph.rewrite.composites import FusionPattern, PatternCheckContext
from zellige.graph.rewrite.rules import PatternMatchingRewriter
from zellige.graph.transform import *  # noqa: F403

DONE_BY_THE_BUILD = (
    "AnnotateTIROpPattern", "AttachGlobalSymbol", "CallTIRRewrite", "ComputePrimValue", "FuseOps", "FuseTIR",
    "FuseTransposeMatmul", "KillAfterLastUse", "LambdaLift", "LowerAllocTensor", "LowerRuntimeBuiltin",
    "RemovePurityChecking", "RewriteCUDAGraph", "RewriteDataflowReshape", "StaticPlanBlockMemory",
    "VMShapeLower",
)  # fmt: skip


def left_to_the_build(name: str, *options: Any, **named: Any) -> Pass:
    """A pass that changes nothing. Its options only steer how TVM would generate code."""
    return ModulePass(name, lambda mod: mod)


globals().update({name: functools.partial(left_to_the_build, name) for name in DONE_BY_THE_BUILD})


def LegalizeOps(
    customize_legalize_map: Any = None, skip_ops: Any = None, enable_warning: bool = False
) -> Pass:
    if customize_legalize_map:
        hint = "replace those operators by R.call_tir of a tile kernel, with rewrite_call"
        raise UnsupportedError("LegalizeOps takes no rules in tensor expressions", hint=hint)
    return left_to_the_build("LegalizeOps")


def _batch_norm_mode(name: str, training: bool, func_name: str | None = None) -> Pass:
    """The build decomposes operators itself. What remains is the choice of a batch norm's statistics."""
    rule = PatternMatchingRewriter.from_pattern(
        is_op("relax.nn.batch_norm")(varg_default_wildcard=True).has_attr({"training": not training}),
        lambda call, found: Call(call.op, call.args, {**call.attrs, "training": training}),
    )
    change = FunctionPass(name, rule)
    return change if func_name is None else ApplyPassToFunction(change, re.escape(func_name), True)


DecomposeOpsForInference = functools.partial(_batch_norm_mode, "DecomposeOpsForInference", False)
DecomposeOpsForTraining = functools.partial(_batch_norm_mode, "DecomposeOpsForTraining", True)


def RunCodegen(*options: Any, **named: Any) -> Pass:
    hint = "give composite functions to tile kernels with relax.transform.CallKernels, or just build them"
    raise UnsupportedError("Zellige has no external code generators", hint=hint)


__getattr__ = missing_names("tvm.relax.transform")
