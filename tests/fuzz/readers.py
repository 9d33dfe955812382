"""Damaged input for the script parser and the loaders: `python -m fuzz.readers FIRST END`.

A reader must give either a result that is sound or one of Zellige's own errors.
"""

import functools
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

from graph.test_random_graphs import random_function

from zellige import export, graph
from zellige.errors import ZelligeError
from zellige.graph import stock
from zellige.runtime import cache

_TESTS = Path(__file__).parent.parent
_TOKEN = re.compile(r'"[^"\n]*"|\w+|\s+|.')
_ODD_TOKENS = (
    *("0", "-1", "1.5", "1e999", "99999999999999999999", "None", "True", "...", '""', '"n"', '"int8"', '"é"'),
    *(
        "()",
        "[]",
        "{}",
        "[0]",
        "(1, 2)",
        "*",
        "**",
        "-",
        "//",
        "@",
        ".",
        ",",
        ":",
        "=",
        "\n",
        "\0",
        "lambda: 0",
    ),
    *("R", "T", "I", "R.Tensor", "R.nn", "T.int64()", "R.shape([2])", "R.const(1)", "__class__", "return "),
)


@functools.cache
def _script(number):
    function = random_function(number, length=4)
    return (graph.FuseOpsByPattern(stock.FUSIONS)(function) if number % 2 else function).script(
        show_meta=True
    )


def damaged_script(rng):
    tokens = _TOKEN.findall(_script(rng.randrange(20)))
    words = [position for position, token in enumerate(tokens) if token[0].isalnum() or token[0] == '"']
    for _ in range(rng.choice([1, 1, 2, 3])):
        position = rng.choice(words) if rng.random() < 0.8 else rng.randrange(len(tokens))
        tokens[position] = rng.choice([rng.choice(_ODD_TOKENS), tokens[rng.choice(words)], ""])
    return "".join(tokens)


def damaged_bytes(rng, data):
    start = rng.randrange(len(data) if rng.random() < 0.5 else min(len(data), 256))
    end = rng.choice([start, start + 1, start + 1, start + 8, len(data)])
    filling = rng.choice([b"", rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, b"9", b'"'])
    return data[:start] + filling + data[end:]


def read_a_script(rng, folder):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SyntaxWarning)
            parsed = graph.from_source(damaged_script(rng))
    except ZelligeError:
        return
    graph.assert_structural_equal(graph.from_source(parsed.script(show_meta=True)), parsed)


def read_a_saved_graph(rng, folder):
    sound = _TESTS / "graph/fixtures/module_v1.safetensors"
    (folder / "graph").write_bytes(damaged_bytes(rng, sound.read_bytes()))
    try:
        loaded = graph.load(folder / "graph")
    except ZelligeError:
        return
    graph.assert_structural_equal(loaded, graph.load(sound))


def read_an_export(rng, folder):
    sound = (_TESTS / "export/fixtures/add-cpu-v1.zellige").read_bytes()
    (folder / "export").write_bytes(data := damaged_bytes(rng, sound))
    try:
        export.load(folder / "export")
    except ZelligeError:
        return
    assert data == sound


def read_a_cache_entry(rng, folder):
    """Tuning choices are stored in the same way."""
    key, record, payload = cache.key_of("fuzzed"), {"sizes": [1, 2]}, bytes(range(200))
    with mock.patch.dict(os.environ, ZELLIGE_CACHE_DIR=str(folder / "cache")):
        cache.write("tuning", key, record, payload)
        (entry,) = cache.entries()
        entry.path.write_bytes(damaged_bytes(rng, entry.path.read_bytes()))
        assert cache.read("tuning", key) in (None, (record, payload))


READERS = [read_a_script, read_a_saved_graph, read_an_export, read_a_cache_entry]


def main(first, end):
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, end):
            for read in READERS:
                try:
                    read(random.Random(seed), Path(folder))
                except Exception as error:
                    failures += 1
                    print(seed, read.__name__, *traceback.format_exception(error, limit=-2), flush=True)
    print(f"{end - first} inputs for each reader, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main(*map(int, sys.argv[1:])))
