"""The stored rows."""

import json
from pathlib import Path

ROOT = Path(__file__).parent.parent


def stored(device):
    return ROOT / "docs" / "speed" / f"{device}.json"


def store(path, suite, records):
    """Replaces these rows of a suite, and keeps all others. Each row is a line."""
    rows = {(row["suite"], row["name"]): row for row in json.loads(path.read_text())} if path.exists() else {}
    for record in records:
        text = json.dumps({"suite": suite, **record._asdict()})
        rows[suite, record.name] = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
    (draft := path.with_suffix(".tmp")).write_text(
        "[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n"
    )
    draft.replace(path)
