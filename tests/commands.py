"""Running `mgt` inside the test's process, which spares importing torch again."""

import io
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from mgt.cli.main import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def attempt(*arguments):
    out, err, log = io.StringIO(), io.StringIO(), logging.getLogger("mgt")
    with (
        mock.patch.object(sys, "argv", ["mgt", *map(str, arguments)]),
        mock.patch.multiple(log, handlers=[], propagate=True),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code, out.getvalue(), err.getvalue())


def mgt(*arguments):
    outcome = attempt(*arguments)
    assert outcome.code == 0, outcome.err
    return outcome.out


def refusal(*arguments):
    outcome = attempt(*arguments)
    assert outcome.code == 1, outcome.err
    assert outcome.err.splitlines()[-1].startswith("error: "), outcome.err
    return outcome.err


def assignments(**values):
    return [word for key, value in values.items() for word in ("--set", f"{key}={value}")]
