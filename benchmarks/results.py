"""Measured rows: stored as JSON, a file for each machine, and laid out as tables."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).parent / "results"
OURS = "ours"


def record(hardware, rows):
    """A measured workload replaces all its earlier rows, so each ratio comes from one run."""
    path = FOLDER / f"speed-{re.sub(r'[^a-z0-9]+', '-', hardware.lower())}.json"
    earlier = json.loads(path.read_text())["rows"] if path.exists() else []
    merged = by_workload(earlier) | by_workload(rows)
    lines = ",\n".join(json.dumps(row) for own in merged.values() for row in own.values())
    path.write_text(f'{{"hardware": {json.dumps(hardware)}, "rows": [\n{lines}\n]}}\n')
    return path


def by_workload(rows):
    grouped = {}
    for row in rows:
        grouped.setdefault(row["workload"], {})[row["contender"]] = row
    return grouped


def fastest_peer(own):
    peers = (row for name, row in own.items() if name != OURS and row["rival"])
    return min(peers, key=lambda row: row["ms"], default=None)


def table(rows):
    """A line for each workload: milliseconds (MiB), and how much longer the fastest peer takes."""
    contenders = list(dict.fromkeys(row["contender"] for row in rows))
    lines = []
    for workload, own in by_workload(rows).items():
        peer = fastest_peer(own)
        lead = f"{_ratio(peer['ms'] / own[OURS]['ms'])}x" if peer else ""
        lines.append([workload, *(_cell(own.get(name)) for name in contenders), lead])
    header = ["ms (peak MiB)" if any(row["mib"] for row in rows) else "ms", *contenders, "our lead"]
    columns = len(header) - (not any(line[-1] for line in lines))
    return markdown([line[:columns] for line in (header, *lines)])


def markdown(lines):
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _ratio(ratio):
    return f"{ratio:.{2 if ratio < 2 else 1}f}"


def _cell(row):
    if row is None:
        return ""
    time = f"{row['ms']:,.0f}" if row["ms"] >= 100 else f"{row['ms']:.3g}"
    return f"{time} ({row['mib']:,.0f})" if row["mib"] and row["mib"] >= 0.5 else time
