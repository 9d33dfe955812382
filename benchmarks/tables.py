"""Writes the manual's tables, and the README's summary and chart, from the rows in docs/speed/.

    python benchmarks/tables.py

A table stands between `<!-- speed gpu: ARGUMENTS -->` (or `cpu`) and `<!-- end -->`, where the arguments
are those of run.py that measure it. Rows named "line @ column" share a line.
"""

import json
import re
import shlex
import statistics
from pathlib import Path

from zellige.bench.records import OURS, Record, as_svg, summary

ROOT = Path(__file__).parent.parent
EXTRAS = {
    "first_call_s": "First call, s",
    "gib": "Memory, GiB",
    "error": "Error",
    "left_to_torch": "Left to torch",
}
HEADLINES = [  # The work, its peer, the device, the suite, and the rows.
    ("[Single kernels](docs/speed.md#gpu)", "the faster of TileLang and PyTorch", "gpu", "yardstick", ""),
    ("[The library](docs/kernels/speed.md)", "TileKernels", "gpu", "library", "@ (training|decoding)"),
    ("[`gemm`](docs/kernels/matmul.md#speed)", "cuBLAS", "gpu", "gemm", ""),
    ("[`attention`](docs/kernels/attention.md#speed)", "cuDNN", "gpu", "attention", ""),
    ("[Serving, training](docs/speed.md#other-figures)", "FlashInfer and others", "gpu", "specialists", ""),
    ("[TileLang's examples](docs/migrating.md#speed)", "TileLang", "gpu", "tilelang_examples", ""),
    ("[TileKernels' own kernels](docs/migrating.md#speed)", "TileLang", "gpu", "tilekernels", ""),
    ("[Whole models, inference](docs/models.md#decoding)", "Inductor", "gpu", "workloads", "decode|prefill"),
    ("[Whole models, training](docs/training.md#speed)", "Inductor", "gpu", "workloads", "train"),
    ("[FlexAttention](docs/training.md#speed)", "Inductor", "gpu", "flex_attention", ""),
    ("[tf32 products](docs/models.md#quantised-weights)", "cuBLAS", "gpu", "precision", "tf32"),
    ("[Single kernels on a CPU](docs/speed.md#cpu)", "PyTorch", "cpu", "yardstick", ""),
    ("[The library on a CPU](docs/kernels/speed.md#cpu)", "`torch.compile`", "cpu", "library", ""),
    ("[ONNX models on a CPU](docs/onnx.md#speed)", "ONNX Runtime", "cpu", "onnx_models", ""),
]  # fmt: skip
CHARTED = {
    "yardstick": "^(per_token_cast|swiglu_cast|rotary) 8192|^softmax|^matmul 4096|^attention",
    "specialists": "^paged decode 64x4096$|^fp8 gemm 4096",
    "workloads": "^decode.* 1x|^prefill llama|^train (llama|gpt2)",
}
BEHIND = 0.975


def stored(device):
    return ROOT / "docs" / "speed" / f"{device}.json"


def store(path, suite, records):
    """Replaces these rows of a suite, and keeps all others. Each row is a line."""
    rows = {(row["suite"], row["name"]): row for row in json.loads(path.read_text())} if path.exists() else {}
    for record in records:
        text = json.dumps({"suite": suite, **record._asdict()})
        rows[suite, record.name] = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
    lines = ",\n".join(map(json.dumps, rows.values()))
    (draft := path.with_suffix(".tmp")).write_text(f"[\n{lines}\n]\n")
    draft.replace(path)


def load(device, suite, only=""):
    rows = [row for row in json.loads(stored(device).read_text()) if row.pop("suite") == suite]
    if found := [Record(**row) for row in rows if re.search(only, row["name"])]:
        return found
    raise LookupError(f"{stored(device)} has no row of {suite} that matches {only!r}")


def unique(values):
    return list(dict.fromkeys(values))


def number(value):
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown(lines):
    """Each line is a dictionary from headings to cells."""
    headings = unique(heading for line in sorted(lines, key=len, reverse=True) for heading in line)
    rows = [headings, ["---"] * len(headings), *([line.get(each, "") for each in headings] for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def table(records):
    is_short = statistics.median(record.sides[OURS]["ms"] for record in records) < 0.7
    unit, scale = ("µs", 1e3) if is_short else ("ms", 1)
    has_one_field = len(unique(tuple(record.sides) for record in records if record.speed)) == 1
    lines = {}
    for record in records:
        title, _, column = record.name.partition(" @ ")
        line, ours = lines.setdefault(title, {"Row": title}), record.sides[OURS]
        times = {side: number(figures["ms"] * scale) for side, figures in record.sides.items()}
        speed = f"{record.speed:.2f}" if record.speed else ""
        if column:
            line[f"{column}: {unit} (speed)"] = f"{times[OURS]} ({speed})"
            continue
        for side, time in times.items():
            is_named = has_one_field or side == OURS
            line |= {f"{side}, {unit}": time} if is_named else {"Peer": side, f"Its {unit}": time}
        line["Speed"] = speed
        if "replay_ms" in ours:
            line[f"As a CUDA graph, {unit}"] = number(ours["replay_ms"] * scale)
        if record.floor_ms:
            line["Share of the limit"] = f"{record.floor_ms / ours.get('replay_ms', ours['ms']):.0%}"
        for key in (key for key in EXTRAS if key in ours):
            line[EXTRAS[key]] = " / ".join(
                f"{each[key]:.3g}" for each in record.sides.values() if key in each
            )
    return markdown(list(lines.values()))


def setups(records):
    return "; or ".join(unique(", ".join(record.setup) for record in records))


def section(device, arguments):
    suite, *rest = shlex.split(arguments)
    records = load(device, suite, rest[rest.index("--only") + 1] if "--only" in rest else "")
    columns = {}
    for record in records:
        title, _, column = record.name.partition(" @ ")
        columns.setdefault(column, []).append(record._replace(name=title))
    summaries = [f"- {column}: {summary(each)}" for column, each in columns.items()]
    parts = [f"`python benchmarks/run.py {arguments}` ({setups(records)}):", table(records)]
    return "\n\n".join([*parts, "\n".join(summaries) if len(columns) > 1 else summary(records)])


def headline():
    lines, machines = [], []
    for title, peer, *selection in HEADLINES:
        records = sorted((record for record in load(*selection) if record.speed), key=lambda each: each.speed)
        speeds, machines = [record.speed for record in records], machines + [r.setup[0] for r in records]
        behind = [f"{r.name.replace(' @', ',')} ({r.speed:.2f})" for r in records if r.speed < BEHIND]
        figures = statistics.median(speeds), statistics.geometric_mean(speeds), speeds[0]
        lines.append(
            {"Work": title, "Beside": peer, "Rows": str(len(records))}
            | {
                name: f"{x:.2f}"
                for name, x in zip(("Median", "Geometric mean", "Worst"), figures, strict=True)
            }
            | {
                "Behind by 3% or more": "; ".join(
                    behind[:3] + [f"{len(behind) - 3} more"] * (len(behind) > 3)
                )
            }
        )

    def first_calls(suite, peer):
        pairs = [
            [r.sides.get(side, {}).get("first_call_s") for side in (OURS, peer)] for r in load("gpu", suite)
        ]
        return (f"{min(each):.2g} to {max(each):.2g} s" for each in zip(*filter(all, pairs), strict=True))

    return (
        f"{markdown(lines)}\n\nWith empty caches a kernel's first call takes {{}} (TileLang's: {{}}),\n"
        f"and a whole model's {{}} (Inductor's: {{}}). Hardware: {'; '.join(unique(machines))}."
    ).format(*first_calls("yardstick", "TileLang"), *first_calls("workloads", "Inductor"))


def chart():
    records = [
        record for suite, only in CHARTED.items() for record in load("gpu", suite, only) if record.floor_ms
    ]
    title = f"Speed as a share of the hardware's limit: {', '.join(unique(r.setup[0] for r in records))}"
    legend = (
        "The limit is the time of a plain copy of as many bytes, or of the arithmetic at cuBLAS's best rate."
    )
    return as_svg(title, legend, records)


def outdated():
    """The files that disagree with the stored rows, each with the text that it should have."""

    def fill(match):
        opening, device, arguments = match.groups()
        return f"{opening}\n{section(device, arguments) if device else headline()}\n<!-- end -->"

    texts = {ROOT / "docs" / "speed.svg": chart()}
    pattern = r"^(<!-- speed(?: (gpu|cpu): ([^\n]*))? -->)$.*?^<!-- end -->"
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        texts[page] = re.sub(pattern, fill, page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    return {path: text for path, text in texts.items() if text != path.read_text("utf-8")}


if __name__ == "__main__":
    for path, text in outdated().items():
        path.write_text(text, "utf-8")
        print(path.relative_to(ROOT))
