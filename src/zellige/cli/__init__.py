"""The `zellige` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import zellige
from zellige.cli import machine, scripts
from zellige.entry import targets
from zellige.errors import ArgumentError, ZelligeError

__all__ = ["main"]

_PEERS = ("torch", "compile", "tilelang", "tile_kernels")


def _bench(options: argparse.Namespace) -> int:
    from zellige.bench import comparison

    device = options.device or targets.default_device().type
    return comparison.run(device, options.peers, options.only, options.svg, options.rows)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="zellige", description="A tensor compiler for NVIDIA GPUs and CPUs.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"zellige {zellige.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        sentence = f"{text[0].upper()}{text[1:]}."
        each = commands.add_parser(name, help=text, description=sentence, allow_abbrev=False)
        each.set_defaults(action=action)
        return each

    demo = command("demo", _bench, "compile a few kernels, check them and time them beside PyTorch")
    bench = command("bench", _bench, "time kernels beside the installed peers and the hardware's limit")
    demo.set_defaults(peers=["torch"], only="", svg=None, rows=3)
    bench.set_defaults(rows=None)
    bench.add_argument("--only", default="", metavar="TEXT", help="the rows whose name contains this")
    bench.add_argument(
        "--peers", nargs="*", choices=_PEERS, default=_PEERS, help="the default is all of them"
    )
    bench.add_argument("--svg", type=Path, metavar="FILE", help="also draw the result in this file")
    for each in (demo, bench):
        each.add_argument("--device", choices=("cpu", "cuda"), help="the default is the best one present")
    run = command("run", scripts.run, "run a script that imports tilelang, tile_kernels or tvm")
    run.add_argument("--target", help="for kernels that name none: interpreter, simulator, cpu or cuda")
    check = command("check", scripts.check, "run a script's kernels in the GPU simulator, to find races")
    check.add_argument("--arch", help="the GPU to simulate, such as sm_80; the default is sm_90a")
    explain = command("explain", scripts.explain, "run a script, then report the compiler's choices")
    explain.add_argument("--target", help="report for this target, such as cuda:sm_90a, which needs no GPU")
    explain.add_argument("--source", action="store_true", help="print the generated code too")
    explain.add_argument(
        "--conflicts", action="store_true", help="simulate each kernel to count bank conflicts"
    )
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write a page with drawings")
    for each in (run, check, explain):
        each.add_argument("--only", metavar="NAMES", help="alias only these packages, separated by commas")
        each.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
        each.add_argument("script", metavar="SCRIPT")
        each.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER).required = False
    command("doctor", machine.doctor, "list the devices and versions, and what is missing")
    cache = command("cache", machine.cache_command, "show the size of the disk cache, or clear it")
    cache.add_argument("verb", nargs="?", choices=("size", "clear"), default="size")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not hasattr(options, "action"):
        parser.print_help()
        return 2
    try:
        return options.action(options)
    except ArgumentError as error:
        # It is about the command line, not about the line of Python that started the command.
        print(f"zellige: {ZelligeError(error.message, hint=error.hint, notes=error.notes)}", file=sys.stderr)
        return 2
    except (ZelligeError, OSError) as error:
        print(f"zellige: {error}", file=sys.stderr)
        return 2
