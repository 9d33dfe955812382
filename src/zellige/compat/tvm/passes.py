"""The passes, contexts and instruments that only TVM's programs need."""

import re
from functools import partial
from typing import Any

from zellige.compat.tvm import DONE_BY_THE_BUILD
from zellige.errors import UnsupportedError
from zellige.graph import analysis, pipelines
from zellige.graph.dpl import is_op
from zellige.graph.module import IRModule
from zellige.graph.nodes import Call
from zellige.graph.pipelines import ApplyPassToFunction, FunctionPass, ModulePass, Pass, PassInfo
from zellige.graph.rewrite.rules import PatternMatchingRewriter
from zellige.graph.script.evaluator import Namespace


class PassContext(pipelines.PassContext):
    """With the options of TVM 0.19's tuning of passes, which can only be left empty."""

    trace_stack = make_traceable = num_evals = None

    def __init__(self, *args: Any, **named: Any) -> None:
        for name in ("trace", "trace_stack", "make_traceable", "num_evals", "tuning_api_database"):
            if named.pop(name, None):
                raise UnsupportedError("Zellige does not tune passes", hint=f"leave out `{name}`")
        super().__init__(*args, **named)

    def get_tuning_api_database(self) -> None:
        return None


def PrintIR(header: str = "") -> Pass:
    return ModulePass("PrintIR", lambda mod: print(header, mod, sep="\n") or mod)


def pass_instrument(cls: Any = None) -> Any:
    """An instrument needs only its methods."""
    return cls or pass_instrument


class WellFormedInstrument:
    def __init__(self, check_struct_info: bool = True, validate_before_transform: bool = True) -> None:
        self.checks_types, self.checks_before = check_struct_info, validate_before_transform

    def run_before_pass(self, mod: IRModule, info: PassInfo) -> None:
        if self.checks_before:
            self.run_after_pass(mod, info)

    def run_after_pass(self, mod: IRModule, info: PassInfo) -> None:
        if info.name != "Normalize":
            analysis.check_well_formed(mod, self.checks_types)


def left_to_the_build(name: str, *options: Any, **named: Any) -> Pass:
    """A pass that changes nothing. Its options only steer how TVM would generate code."""
    return ModulePass(name, lambda mod: mod)


globals().update({name: partial(left_to_the_build, name) for name in DONE_BY_THE_BUILD.split()})

# The build schedules every kernel, so rules such as `dl.gpu.Matmul()` are only names.
_RULES = "Fallback", "GEMV", "GeneralReduction", "LowBatchGEMV", "Matmul", "RMSNorm", "Reduction", "Transpose"
schedules = Namespace("tvm.dlight.gpu", **{name: partial(left_to_the_build, name) for name in _RULES})
ApplyDefaultSchedule = partial(left_to_the_build, "ApplyDefaultSchedule")
DefaultGPUSchedule = partial(left_to_the_build, "DefaultGPUSchedule")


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


DecomposeOpsForInference = partial(_batch_norm_mode, "DecomposeOpsForInference", False)
DecomposeOpsForTraining = partial(_batch_norm_mode, "DecomposeOpsForTraining", True)


def RunCodegen(*options: Any, **named: Any) -> Pass:
    hint = "give composite functions to tile kernels with relax.transform.CallKernels, or just build them"
    raise UnsupportedError("Zellige has no external code generators", hint=hint)


def get_default_pipeline(target: Any) -> Any:
    return pipelines.get_pipeline("default")
