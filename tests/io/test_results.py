"""The writer, with a stand-in for the model that shouts its records."""

import os
import signal
import stat
import subprocess
import sys

import pytest

from mgt import InputError
from mgt.io.results import Destination, Form
from mgt.io.writing import locked
from mgt.nn.batching import under_budget

FORM = Form("{}\n".format, "head", "head\n", "foot\n")


def run(path, records, identity="", **options):
    """The records that had to be worked on. As a model does, it reads ahead by a batch."""
    worked = []

    def checked():
        for record in records:
            if record == "!":
                raise InputError("bad record")
            yield record

    def work(given):
        for batch in under_budget(given, len, 2):
            worked.extend(batch)
            yield from map(str.upper, batch)

    destination = Destination(path, **options)
    destination.check([FORM])
    destination.write(checked(), work, FORM, identity)
    return "".join(worked)


@pytest.fixture
def stopped(tmp_path):
    (path := tmp_path / "out").write_text("head\nearlier")
    path.chmod(0o600)
    with pytest.raises(InputError, match="bad record"):
        run(path, "abc!d")
    return path


def test_a_bad_record_keeps_the_finished_results_and_the_earlier_file(stopped):
    partial = stopped.with_name("out.partial")
    assert (stopped.read_text(), partial.read_text()) == ("head\nearlier", "head\nA\nB\nC\n")
    assert stat.S_IMODE(partial.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("records", "options", "worked"),
    [
        ("abcde", {"resume": True}, "de"),
        ("axcde", {"resume": True}, "xcde"),
        ("ab", {"resume": True}, ""),
        ("abcde", {"resume": True, "identity": "another model"}, "abcde"),
        ("abcde", {}, "abcde"),
    ],
)
def test_a_resumed_run_keeps_only_the_results_that_still_fit(stopped, records, options, worked):
    assert run(stopped, records, **options) == worked
    assert stopped.read_text().split() == ["head", *records.upper(), "foot"]
    assert stat.S_IMODE(stopped.stat().st_mode) == 0o600
    assert os.listdir(stopped.parent) == ["out"]


def test_a_cut_or_edited_result_is_made_again(stopped):
    stopped.with_name("out.partial").write_text("head\nA\nX\nC")
    assert run(stopped, "abc", resume=True) == "bc"
    assert stopped.read_text() == "head\nA\nB\nC\nfoot\n"


KILLED = """
import os, pathlib, signal, sys
from mgt.io.results import Destination, Form
def work(records):
    yield from (r.upper() if r != "c" else os.kill(os.getpid(), signal.SIGKILL) for r in records)
Destination(pathlib.Path(sys.argv[1])).write("abcd", work, Form("{}\\n".format, "", "head\\n"))
"""


def test_a_killed_run_goes_on(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "out"])
    assert killed.returncode == -signal.SIGKILL
    assert run(tmp_path / "out", "abcd", resume=True) == "cd"


@pytest.mark.parametrize("name", ["out", "out.partial", "out.skipped"])
def test_a_file_of_someone_elses_is_kept(tmp_path, name):
    (theirs := tmp_path / name).write_text("notes")
    with pytest.raises(InputError, match="--overwrite"):
        run(tmp_path / "out", "a")
    with pytest.raises(InputError, match="is an input"):
        run(tmp_path / "out", "a", overwrite=True, inputs=[theirs])
    assert theirs.read_text() == "notes"
    assert run(tmp_path / "out", "a", overwrite=True) == "a"


def test_two_runs_cannot_share_a_file(tmp_path):
    with (
        locked(tmp_path / ".mgt-out.lock", tmp_path),
        pytest.raises(InputError, match="another run"),
    ):
        run(tmp_path / "out", "a")


def test_standard_output_says_where_it_stops(capsys, caplog):
    with pytest.raises(InputError):
        run(None, "abc!")
    assert capsys.readouterr().out == "head\nA\nB\nC\n"
    assert "stops after 3 records" in caplog.text
