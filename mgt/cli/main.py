"""The `mgt` command. Commands import torch only once they run, which keeps `--help` quick."""

import io
import logging
import os
import sys

import typer

from mgt.cli import dialogue, spans
from mgt.errors import MgtError
from mgt.io.escaping import inert

app = typer.Typer(
    help="Terms and their status from Chinese consultations, and coded mentions from reports.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (dialogue.extract, dialogue.evaluate, dialogue.train):
    app.command()(command)
app.add_typer(spans.app, name="spans")


class ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar swaps sys.stderr to print above itself.
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(prefix + inert(record.getMessage()), file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # CSV brings its own line ends
    log = logging.getLogger("mgt")
    log.handlers, log.propagate = [ToStandardError()], False
    # Of several processes, only the first reports progress.
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        app(prog_name="mgt")
    except (MgtError, OSError) as error:
        print(f"error: {inert(str(error))}", file=sys.stderr)
        sys.exit(1)
