"""`tvm.transform` and `tvm.instrument`."""

from typing import Any

from zellige.compat.aliases import missing_names
from zellige.errors import UnsupportedError
from zellige.graph import analysis, pipelines
from zellige.graph.module import IRModule
from zellige.graph.pipelines import ApplyPassToFunction, ModulePass, Pass, PassInfo, Sequential, module_pass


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


PassInstrument = object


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


__getattr__ = missing_names("tvm.ir.transform")
