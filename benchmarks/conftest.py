"""`pytest benchmarks` measures, then prints one table for each file."""

import pytest
import torch

from benchmarks import results
from benchmarks.measuring import hardware, median_seconds, peak_bytes

ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--corpus", help="dialogues to take the turns from, in any supported format")
    parser.addoption("--span-model", help="a folder from `mgt spans train`")
    parser.addoption("--reports", help="reports for that model to read")
    parser.addoption("--without", action="append", default=[], help="a peer to leave out")
    parser.addoption("--record", action="store_true", help="store the rows in benchmarks/results")


def pytest_configure(config):
    config.stash[ROWS] = []


@pytest.fixture
def corpus(request):
    return request.config.getoption("--corpus")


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
def measure(request):
    """Time each contender's work, of which one call does `units` of what the workload counts."""

    def run(workload, works, units=1, memory=True, not_peers=(), once=False, **facts):
        for contender, seconds in median_seconds(works, once).items():
            count = units[contender] if isinstance(units, dict) else units
            row = {
                "suite": request.module.__name__.rpartition("test_")[2],
                "workload": workload,
                "contender": contender,
                "rival": contender not in not_peers,
                "ms": round(1000 * seconds / count, 3),
                "mib": round(peak_bytes(works[contender]) / 2**20, 1) if memory else None,
                "torch": torch.__version__,
            }
            request.config.stash[ROWS].append(row | facts)

    return run


def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash[ROWS]
    for suite in dict.fromkeys(row["suite"] for row in rows):
        terminalreporter.section(f"{suite}: {hardware()}")
        terminalreporter.write_line(results.table([row for row in rows if row["suite"] == suite]))
    if rows and config.getoption("--record"):
        terminalreporter.write_line(f"recorded in {results.record(hardware(), rows)}")
