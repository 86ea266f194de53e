"""`python -m benchmarks.gpu`, as far as it can run without a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Triton needs Linux")


def test_a_rehearsal_records_its_rows_and_redraws_a_copy_of_the_readme(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = (gpu.ROOT / "README.md").read_bytes()
    command = [sys.executable, "-m", "benchmarks.gpu", "headlines", "--rehearse"]
    done = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    copy = Path(done.stdout.split()[-1])
    rows = json.loads((copy / "benchmarks/results/speed-rehearsal-gpu.json").read_text())["rows"]
    assert len({row["workload"] for row in rows}) == 4
    assert all(row["device_ms"] > 0 for row in rows)
    readme = (copy / "README.md").read_text("utf-8")
    assert "On Rehearsal GPU, the stages of `benchmarks.gpu` ended so: headlines passed." in readme
    assert "Attention on 320 tokens of generated dialogue" in readme
    assert (gpu.ROOT / "README.md").read_bytes() == before


def test_a_stage_goes_on_past_a_failure_and_is_cut_off_in_time(tmp_path):
    def python(code):
        return [sys.executable, "-c", code]

    assert (
        gpu.run([python("exit(1)"), python(f"open({str(tmp_path / 'ran')!r}, 'w')")], 60)
        == "failed"
    )
    assert (tmp_path / "ran").exists()
    assert gpu.run([python("import time; time.sleep(60)")], 0.2) == "out of time"
    assert gpu.run([["no-such-sanitizer"]], 60) == "not run, for lack of no-such-sanitizer"
