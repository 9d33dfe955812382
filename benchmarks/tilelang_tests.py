"""Runs TileLang's own tests on Zellige, and counts those that pass.

    python benchmarks/tilelang_tests.py CHECKOUT [FILE ...] [--jobs 8] [--failures failures.tsv]

A test is a "values" test if it, or a function of its file that it names, compares tensors. If it also
reads TileLang's generated text or its IR, it is "mixed". Any other is "other". Without a GPU, `cuda`
means the CPU.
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
PINS = re.compile(
    r"assert .*\b(src|source|code|\w+_source|\w+_code)\b|tilelang\.lower|tvm\.lower|\.adapter\b"
)
OTHER_HARDWARE = {"amd", "metal", "webgpu"}


def kinds_of_tests(path):
    functions = {
        node.name: node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)
    }

    def kind(test):
        reached = [test]
        for name in reached:
            named = {node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)}
            reached += sorted(named.intersection(functions).difference(reached))
        text = "\n".join(ast.unparse(functions[name]) for name in reached)
        return "other" if not COMPARES.search(text) else "mixed" if PINS.search(text) else "values"

    return {name: kind(name) for name in functions if name.startswith("test")}


def run_file(checkout, path, seconds):
    """The kind, outcome, name and message of each test. A file that gives no report fails as a whole."""
    kinds = kinds_of_tests(path)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-B", "-m", "pytest", "--zellige", "-p", "no:cacheprovider", str(path)]
        environment = {**os.environ, "TILELANG_CACHE_DIR": folder}
        try:
            subprocess.run(
                [*command, f"--junitxml={report}"],
                cwd=checkout,
                env=environment,
                capture_output=True,
                timeout=seconds,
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
        results = pool.map(lambda path: run_file(checkout, path, options.seconds), paths)
        for path, rows in zip(paths, results, strict=True):
            for kind, outcome, name, message in rows:
                counts[kind, outcome] += 1
                if outcome == "failed":
                    print(kind, path.relative_to(checkout), name, message, sep="\t", file=failures)
    print(f"{'':8}{'passed':>8}{'failed':>8}{'skipped':>8}")
    for kind in ("values", "mixed", "other"):
        print(f"{kind:8}" + "".join(f"{counts[kind, each]:8}" for each in ("passed", "failed", "skipped")))


if __name__ == "__main__":
    main()
