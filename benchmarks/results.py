"""Measured rows: stored as JSON, a file for each machine, and laid out as tables."""

import json
import os
import re
from pathlib import Path

from mgt.io.writing import replacing

ROOT = Path(os.environ.get("MGT_REHEARSAL") or Path(__file__).parent.parent)
FOLDER = ROOT / "benchmarks" / "results"
OURS = "ours"


def path_for(kind, hardware):
    return FOLDER / f"{kind}-{re.sub(r'[^a-z0-9]+', '-', hardware.lower())}.json"


def source_name(corpus):
    return "/".join(Path(corpus).parts[-2:]) if corpus else "generated"


def rows_of(hardware):
    path = path_for("speed", hardware)
    return json.loads(path.read_text())["rows"] if path.exists() else []


def record(hardware, rows):
    """A measured workload replaces all its earlier rows, so each ratio comes from one run."""
    merged = by_workload(rows_of(hardware)) | by_workload(rows)
    lines = ",\n".join(json.dumps(row) for own in merged.values() for row in own.values())
    with replacing(path_for("speed", hardware)) as path:
        path.write_text(f'{{"hardware": {json.dumps(hardware)}, "rows": [\n{lines}\n]}}\n')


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
        lead = f"{_ratio(peer['ms'] / own[OURS]['ms'])}x" if peer and OURS in own else ""
        lines.append([workload, *(_cell(own.get(name)) for name in contenders), lead])
    unit = "wall / device ms" if any("device_ms" in row for row in rows) else "ms"
    header = [unit + " (peak MiB)" * any(row["mib"] for row in rows), *contenders, "our lead"]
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
    times = (row[key] for key in ("ms", "device_ms") if key in row)
    time = " / ".join(f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}" for ms in times)
    return f"{time} ({row['mib']:,.0f})" if row["mib"] and row["mib"] >= 0.5 else time


def counts(title, rows):
    header = [title, *next(iter(rows.values()))]
    cells = (
        [name, *(f"{n:,.{int(n < 100)}f}" for n in row.values())] for name, row in rows.items()
    )
    return markdown([header, *cells])
