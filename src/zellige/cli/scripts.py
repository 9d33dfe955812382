"""The commands that run a user's script: `run`, `check` and `explain`."""

import functools
import os
import runpy
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from multiprocessing import spawn
from pathlib import Path
from typing import Any

import zellige
from zellige import compat
from zellige.cuda import driver
from zellige.entry import kernel as kernels
from zellige.entry import targets
from zellige.entry.kernel import JITKernel
from zellige.errors import ArgumentError, ExecutionError, ZelligeError
from zellige.runtime.arrays import HOST

_OUR_FOLDER = f"{Path(zellige.__file__).parent}{os.sep}"


def _print_error(error: Exception) -> None:
    """Print the traceback from the script on. A diagnostic needs none of the compiler's frames."""
    report = traceback.TracebackException.from_exception(error)
    is_ours = [frame.filename.startswith((_OUR_FOLDER, "<zellige", "<frozen")) for frame in report.stack]
    if isinstance(error, ZelligeError) and not os.environ.get("ZELLIGE_TRACEBACK"):
        report.stack[:] = [frame for frame, ours in zip(report.stack, is_ours, strict=True) if not ours]
    else:
        del report.stack[: [*is_ours, False].index(False)]
    sys.stdout.flush()
    print("".join(report.format()), end="", file=sys.stderr)


class _StandIns:
    """Installs the aliases when it is made, and so also in a process that unpickles it."""

    def __init__(self, names: Sequence[str], maps_cuda: bool) -> None:
        self._arguments = names, maps_cuda
        compat.install(names)
        if maps_cuda:
            compat.map_cuda_to_cpu()

    def __reduce__(self) -> tuple[Any, ...]:
        return _StandIns, self._arguments

    def pass_on_to_spawned_processes(self) -> None:
        """They import the script afresh, just after they unpickle this data."""
        usual = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {**usual(name), "zellige": self}


def _execute(options: Namespace) -> int:
    """Run the script as `__main__`, and return its exit status."""
    path = Path(options.script)
    if not options.is_module and not path.exists():
        hint = "for a module, put -m before its name"
        raise ArgumentError(f"there is no file {options.script!r}", hint=hint)
    is_on_host = targets.default_device().type == "cpu"
    if not is_on_host:
        driver.api()  # A target that asks for a missing GPU fails here, with what to install.
    names = options.only.split(",") if options.only else compat.NAMES
    _StandIns(names, is_on_host).pass_on_to_spawned_processes()
    sys.argv = [options.script, *options.arguments]
    sys.path[0] = os.getcwd() if options.is_module else str(path.resolve().parent)
    try:
        if options.is_module:
            runpy.run_module(options.script, run_name="__main__", alter_sys=True)
        elif path.suffix.lower() == ".ipynb":
            from zellige.cli.notebooks import run_notebook

            run_notebook(path)
        else:
            runpy.run_path(os.path.abspath(path), run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        return stop.code or 0
    except Exception as error:
        sys.last_value = error
        _print_error(error)
        return 1
    return 0


def _execute_and_collect(
    options: Namespace, keeps_arguments: bool = False
) -> tuple[int, dict[JITKernel, Sequence[Any]]]:
    """Also gives the kernels that ran, without the candidates that tuning turned down."""
    ran: dict[JITKernel, Sequence[Any]] = {}

    def record(kernel: JITKernel, args: Sequence[Any]) -> None:
        from zellige.profiler.supply import private_copies

        ran[kernel] = private_copies(args, device="cpu") if keeps_arguments else ()

    kernels.on_first_launch = record
    try:
        status = _execute(options)
    finally:
        kernels.on_first_launch = None
    return status, {k: args for k, args in ran.items() if k.config is None or k.latency is not None}


def run(options: Namespace) -> int:
    if options.target:
        targets.set_process_default(options.target)
    return _execute(options)


def _watch_for_faults(simulator: Any) -> list[ExecutionError]:
    """A list that gets each fault that the simulator finds, even if the script goes on to catch it."""
    faults, load = list[ExecutionError](), simulator.load

    def watched(launch: Callable[..., None], *arguments: Any) -> None:
        try:
            launch(*arguments)
        except ExecutionError as fault:
            faults.append(fault)
            raise

    simulator.load = lambda *arguments: functools.partial(watched, load(*arguments))
    return faults


def check(options: Namespace) -> int:
    targets.set_process_default(f"simulator:{options.arch or targets.DEFAULT_ARCH}")
    faults = _watch_for_faults(targets.backend_for(targets.for_device(HOST), HOST.ordinal))
    status, ran = _execute_and_collect(options)
    caught = [fault for fault in faults if fault is not getattr(sys, "last_value", None)]
    for text in dict.fromkeys(f"{type(fault).__name__}: {fault}" for fault in caught):
        print(f"zellige: the script caught this {text}", file=sys.stderr)
    if status or faults:
        return status or 1
    simulated = [kernel for kernel in ran if kernels.latest_target(kernel).kind == "simulator"]
    for kernel in ran:
        outcome = f"not checked, since it names the target {kernels.latest_target(kernel)}"
        print(f"zellige: {kernel.name}: {'no fault found' if kernel in simulated else outcome}")
    if not simulated:
        print("zellige: the script ran no kernel in the simulator, so nothing was checked", file=sys.stderr)
    return 0 if simulated else 1


def explain(options: Namespace) -> int:
    from zellige.explain import joined

    target = options.target or ("cuda" if options.conflicts else None)
    targets.parse(target)
    status, ran = _execute_and_collect(options, keeps_arguments=options.conflicts)
    explanations = []
    for kernel, args in ran.items():
        explanations.append(kernel.explain(*args, target=target))
        print(f"\n{explanations[-1]}")
        if options.source:
            print(kernel.get_kernel_source(target=target))
    if not ran:
        print("zellige: the script ran no kernel", file=sys.stderr)
    elif options.html:
        options.html.write_text(joined(explanations).html(), encoding="utf-8", errors="replace")
    return status
