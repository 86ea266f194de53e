"""Scores for a person, or as JSON."""

from collections.abc import Mapping
from typing import Any

from mgt.io.escaping import inert, json_line


def print_scores(title: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headings = list(next(iter(rows.values()), ()))
    table = Table(title, *(Column(name, justify="right") for name in headings), box=box.SIMPLE_HEAD)
    for name, row in rows.items():
        table.add_row(
            Text(inert(name)),
            *(f"{v:.3f}" if isinstance(v, float) else str(v) for v in row.values()),
        )
    Console().print(table)


def print_json(value: object) -> None:
    print(json_line(value), end="")
