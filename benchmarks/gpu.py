"""From a clone on a machine with a GPU to recorded figures and a redrawn README.

    python -m benchmarks.gpu [STAGE...] [--data FOLDER] [--go-on] [--rehearse]

Stages run in order of worth, and one that fails does not stop the next. Each is cut off before
eight minutes, keeps the rows that it has measured, and takes up the rest under --go-on.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
STAGE_SECONDS = 450
HEADLINES = "large or medium or full512 or full4096"
STAGES = (
    "tests",
    "headlines",
    "sanitizer",
    "tuning",
    "models",
    "speech",
    "masks",
    "shapes",
    "modules",
    "commands",
)


def commands_of(stage, given):
    """Each is a list of words."""
    python = [sys.executable, "-m"]

    def measure(files, *, only="", corpus="chunyu/dev.json"):
        words = [f"benchmarks/test_{name}.py" for name in files.split()]
        words += ["-k", only, "--record", *["--go-on"] * given.go_on]
        words += ["--corpus", str(given.data / corpus)] if given.data else []
        words += ["--without", "compiled", "--without", "flex"] * given.rehearse  # slow to compile
        return [*python, "pytest", "-q", "--benchmark-quiet", *words]

    # Compiling takes most of the tests' time, and runs on the CPU.
    workers = str(min(os.cpu_count() or 1, 12))
    tests = [*python, "pytest", "-q", "-n", workers, "-m", "not simulated"]
    tests += ["tests/attention", "tests/dialogue/test_steps.py", "-k"]
    check = [*python, "examples.compiled_kernels"]
    sanitize = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name=kns=_kernel", "--tool"]
    masks, cmdd = "adjacent or interlace or fourpos or overlapping or limits", "cmdd/dev.zip"
    return {
        "tests": [[*tests, "test_reference" if given.rehearse else "not compiles_and_fits"]],
        "headlines": [
            measure("attention", only="large or medium"),
            *[measure("attention", only="large", corpus=cmdd)] * bool(given.data),
            measure("attention", only="full512 or full4096"),
        ],
        "sanitizer": [check]
        if given.rehearse
        else [[*sanitize, tool, *check] for tool in ("memcheck", "racecheck")],
        "tuning": [measure("tuning")],
        "models": [measure("training inference", only="test_step or test_extract", corpus=cmdd)],
        "speech": [measure("huggingface")],
        "masks": [measure("attention", only=masks)],
        "shapes": [measure("attention", only=f"not ({HEADLINES} or {masks})")],
        "modules": [measure("modules flat layout")],
        "commands": [measure("training commands", only="not test_step", corpus=cmdd)],
    }[stage]


def run(commands, seconds):
    """The outcome of the commands, which share the time."""
    deadline, outcome = time.monotonic() + seconds, "passed"
    for command in commands:
        if not shutil.which(command[0]):
            return f"not run, for lack of {command[0]}"
        process = subprocess.Popen(command, cwd=ROOT, process_group=0, stdin=subprocess.DEVNULL)
        try:
            if process.wait(deadline - time.monotonic()):
                outcome = "failed"
        except subprocess.TimeoutExpired:
            return "out of time" if outcome == "passed" else outcome
        finally:
            with contextlib.suppress(ProcessLookupError):  # with any workers that hold the GPU
                os.killpg(process.pid, signal.SIGKILL)
    return outcome


def start_rehearsal():
    """Results and pages then go to a scratch copy."""
    scratch = Path(tempfile.mkdtemp(prefix="rehearsal-"))
    for name in ("docs", "benchmarks/results"):
        shutil.copytree(ROOT / name, scratch / name)
    for page in ROOT.glob("README*.md"):
        shutil.copy(page, scratch)
    os.environ |= {"MGT_REHEARSAL": str(scratch), "CUDA_VISIBLE_DEVICES": ""}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument(
        "--data", type=Path, help="a folder with cmdd/ and chunyu/; else turns are generated"
    )
    parser.add_argument("--go-on", action="store_true", help="skip the rows that are recorded")
    parser.add_argument("--rehearse", action="store_true", help="at toy size, in a scratch copy")
    given = parser.parse_args()
    if unknown := set(given.stages) - set(STAGES):
        parser.error(f"no stage {', '.join(unknown)}: choose from {', '.join(STAGES)}")
    if given.data:
        given.data = given.data.resolve()
        if missing := [
            n for n in ("chunyu/dev.json", "cmdd/dev.zip") if not (given.data / n).exists()
        ]:
            parser.error(f"{given.data} lacks {' and '.join(missing)}")
    if given.rehearse:
        start_rehearsal()
    from benchmarks import measuring, results  # which read whether this is a rehearsal

    if not (measuring.ON_GPU or given.rehearse):
        parser.error("torch sees no GPU; --rehearse runs without one")
    path, outcomes = results.path_for("checks", measuring.hardware()), {}
    for stage in given.stages or STAGES:
        began = time.monotonic()
        outcomes[stage] = run(commands_of(stage, given), STAGE_SECONDS)
        stages = json.loads(path.read_text())["stages"] if path.exists() else {}
        stages[stage] = outcomes[stage]
        path.write_text(json.dumps({"hardware": measuring.hardware(), "stages": stages}) + "\n")
        outcomes["redrawing"] = run([[sys.executable, "-m", "benchmarks.publish"]], 20)
        print(f"== {stage}: {outcomes[stage]}, in {time.monotonic() - began:.0f} s", flush=True)
    print(*(f"{stage}: {outcome}" for stage, outcome in outcomes.items()), sep="\n")
    print(f"the pages and results are in {results.ROOT}")
    sys.exit(any(outcome in ("failed", "out of time") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
