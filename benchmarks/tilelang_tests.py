"""Runs TileLang's own tests on Zellige, and counts those that pass.

    python benchmarks/tilelang_tests.py CHECKOUT [FILE ...] [--values-only] [--jobs 8] [--failures OUT.tsv]

A test is a "values" test if it, or a function of its file that it names, compares tensors. If it also
reads TileLang's generated text or its IR, it is "mixed". Any other is "other". `--values-only` runs a
copy of each file without its assertions on generated text, and leaves the "other" tests uncounted.
Without a GPU, `cuda` means the CPU. A file that cannot be imported counts one failure for each function.
"""

import argparse
import ast
import collections
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

COMPARES = re.compile(
    r"assert_close|allclose|(torch\.|assert_|array_)equal|\.(item|tolist|all)\(\)|torch\.all"
)
TEXT = re.compile(r"kernel_source|host_source|^(src|source|code|\w+_source|\w+_code)$")
INTERNALS = re.compile(r"tilelang\.lower|tvm\.lower|\.adapter\b|\.transform\.[A-Z]\w+\(")
OTHER_HARDWARE = {"amd", "metal", "webgpu"}


def claims_on_text(function):
    """The function's assertions on generated text, or on what it works out from that."""
    derived = set()

    def reads_text(tree):
        names = (getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tree))
        return any(name in derived or TEXT.search(name) for name in names)

    found = []
    for node in sorted(ast.walk(function), key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.Assign) and reads_text(node.value):
            derived.update(
                name.id for target in node.targets for name in ast.walk(target) if hasattr(name, "id")
            )
        elif isinstance(node, ast.Assert) and reads_text(node.test):
            found.append(node)
    return found


def kinds_of_tests(functions):
    def kind(test):
        reached = [test]
        for name in reached:
            named = {node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)}
            reached += sorted(named.intersection(functions).difference(reached))
        text = "\n".join(ast.unparse(functions[name]) for name in reached)
        pins = INTERNALS.search(text) or any(claims_on_text(functions[name]) for name in reached)
        return "other" if not COMPARES.search(text) else "mixed" if pins else "values"

    return {name: kind(name) for name in functions if name.startswith("test")}


def run_file(path, options):
    """The kind, outcome, name and message of each test. A file that gives no report fails as a whole."""
    tree = ast.parse(path.read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    kinds = kinds_of_tests({function.name: function for function in functions})
    if options.values_only and set(kinds.values()) <= {"other"}:
        return []
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-B", "-m", "pytest", "--zellige", "-p", "no:cacheprovider"]
        if options.values_only:
            command += ["-k", " or ".join(name for name, kind in kinds.items() if kind != "other")]
            for claim in [claim for function in functions for claim in claims_on_text(function)]:
                claim.test = ast.Constant(True)
            path = Path(folder, path.name)
            path.write_text(ast.unparse(tree))
        try:
            subprocess.run(
                [*command, str(path), f"--junitxml={report}"],
                cwd=options.checkout,
                env={**os.environ, "TILELANG_CACHE_DIR": folder},
                capture_output=True,
                timeout=options.seconds,
            )
            cases = list(ElementTree.parse(report).iter("testcase"))
        except (subprocess.TimeoutExpired, FileNotFoundError) as error:
            return [(kind, "failed", name, type(error).__name__) for name, kind in kinds.items()]
    rows = []
    for case in cases:
        name, problem = case.get("name"), next((e for e in case if e.tag in ("failure", "error")), None)
        if problem is not None and problem.get("message") == "collection failure":
            message = problem.text.strip().splitlines()[-1]
            return [(kind, "failed", name, message) for name, kind in kinds.items()]
        outcome = "failed" if problem is not None else "passed" if case.find("skipped") is None else "skipped"
        message = "" if problem is None else " ".join(problem.get("message").split())[:200]
        rows.append((kinds.get(name.partition("[")[0], "other"), outcome, name, message))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*", type=Path, help="within the checkout; all its tests by default")
    parser.add_argument("--values-only", action="store_true", help="drop assertions on generated text")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=300, help="the limit for each file")
    parser.add_argument("--failures", type=Path, default=os.devnull, help="gets a row for each failure")
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    everything = sorted(checkout.glob("testing/python/**/test_*.py"))
    paths = [checkout / file for file in options.files] or [
        path for path in everything if OTHER_HARDWARE.isdisjoint(path.parts)
    ]
    counts = collections.Counter()
    with ThreadPoolExecutor(options.jobs) as pool, open(options.failures, "w", buffering=1) as failures:
        results = pool.map(lambda path: run_file(path, options), paths)
        for path, rows in zip(paths, results, strict=True):
            for kind, outcome, name, message in rows:
                if options.values_only and kind == "other":
                    continue
                counts[kind, outcome] += 1
                if outcome == "failed":
                    print(kind, path.relative_to(checkout), name, message, sep="\t", file=failures)
    print(f"{'':8}{'passed':>8}{'failed':>8}{'skipped':>8}")
    for kind in ("values", "mixed", "other"):
        print(f"{kind:8}" + "".join(f"{counts[kind, each]:8}" for each in ("passed", "failed", "skipped")))


if __name__ == "__main__":
    main()
