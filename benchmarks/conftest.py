"""`pytest benchmarks` measures, then prints one table for each file.

Each contender is a benchmark of pytest-benchmark, in the group of its workload, so its options such
as `--benchmark-json` and `--benchmark-compare` apply.
"""

import copy
from pathlib import Path

import pytest
import torch

from benchmarks import results
from benchmarks.measuring import (
    ON_GPU,
    REHEARSAL,
    device_seconds,
    hardware,
    peak_bytes,
    seconds_in_turns,
)

HOST_SUITES = ("layout", "commands")  # whose work is not on this process's GPU
ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--corpus", help="dialogues to take the turns from, in any supported format")
    parser.addoption("--span-model", help="a folder from `mgt spans train`")
    parser.addoption("--reports", help="reports for that model to read")
    parser.addoption("--plain-model", help="the same span model, trained with no lexicon")
    parser.addoption("--release", help="a built checkout of release 0.1.0, to time beside")
    parser.addoption("--without", action="append", default=[], help="a peer to leave out")
    parser.addoption("--record", action="store_true", help="store the rows in benchmarks/results")
    parser.addoption("--go-on", action="store_true", help="skip what this machine has recorded")


def pytest_configure(config):
    config.stash[ROWS] = []


def pytest_runtest_setup(item):
    if item.config.getoption("--go-on") and any(
        row.get("test") == _identity(item) for row in results.rows_of(hardware())
    ):
        pytest.skip("recorded already")


def _identity(item):
    corpus = item.config.getoption("--corpus")
    return f"{item.name}, {results.source_name(corpus)}"


@pytest.fixture
def corpus(request):
    return request.config.getoption("--corpus")


@pytest.fixture
def release(request):
    given = request.config.getoption("--release")
    return given and Path(given).resolve()


@pytest.fixture
def wanted(request):
    """Those of some contenders' names that `--without` leaves."""
    return lambda names: [n for n in names if n not in request.config.getoption("--without")]


@pytest.fixture
def span_inputs(request):
    given = [request.config.getoption(name) for name in ("--span-model", "--reports")]
    if not all(given):
        pytest.skip("needs --span-model and --reports")
    return given


@pytest.fixture
def measure(request, benchmark):
    """Time each contender's work, of which one call does `units` of what the workload counts."""

    def run(workload, works, units=1, memory=True, not_peers=(), once=False, **facts):
        suite, rows = request.module.__name__.rpartition("test_")[2], []
        for contender, times in seconds_in_turns(works, once or benchmark.disabled).items():
            count, work = units[contender] if isinstance(units, dict) else units, works[contender]
            row = {
                "suite": suite,
                "workload": workload,
                "contender": contender,
                "rival": contender not in not_peers,
                "mib": round(peak_bytes(work) / 2**20, 1) if memory else None,
                "torch": torch.__version__,
                "test": _identity(request.node),
                **facts,
            }
            if (ON_GPU or REHEARSAL) and suite not in HOST_SUITES:
                row["device_ms"] = round(1000 * device_seconds(work) / count, 4)
            stats = _report(benchmark, row, [seconds / count for seconds in times])
            rows.append(row | {"ms": round(1000 * stats.median, 4)})
        request.config.stash[ROWS] += rows
        if request.config.getoption("--record"):  # at once, so that a later crash loses nothing
            results.record(hardware(), rows)

    return run


def _report(benchmark, row, times):
    """The fixture times one function to the end. Taking turns needs a copy for each contender."""
    benchmark._mode = "in turns"
    own = copy.copy(benchmark)
    own.name, own.fullname = (f"{name}[{row['contender']}]" for name in (own.name, own.fullname))
    own.group, own.extra_info = f"{row['suite']}: {row['workload']}", row
    recorded = own._make_stats(iterations=1)
    for seconds in times:
        recorded.update(seconds)
    return recorded.stats


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash[ROWS]
    for suite in dict.fromkeys(row["suite"] for row in rows):
        terminalreporter.section(f"{suite}: {hardware()}")
        terminalreporter.write_line(results.table([row for row in rows if row["suite"] == suite]))
