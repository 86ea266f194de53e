import json
import subprocess
import sys
from importlib.util import find_spec

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.commands import mgt
from tests.dialogue import corpus

# In a process of its own, since Ray changes the one that starts it.
WITH_A_DEATH = """
import os, pathlib, signal, sys
sys.path.insert(0, "examples")
import extract_on_ray, mgt
folder, model = pathlib.Path(sys.argv[1]), sys.argv[2]

class Mortal(mgt.Extractor):
    def __call__(self, batch):
        (folder / f"worker-{os.getpid()}").touch()
        result = super().__call__(batch)
        try:
            (folder / "killed").touch(exist_ok=False)
        except FileExistsError:
            return result
        os.kill(os.getpid(), signal.SIGKILL)

extract_on_ray.start_on_this_machine(3)
extract_on_ray.extract(folder / "in.parquet", folder / "out", 2, model, extractor=Mortal)
"""


@pytest.mark.skipif(not find_spec("ray"), reason='needs the extra "ray"')
def test_two_workers_give_the_commands_findings_though_one_is_killed(learned, tmp_path, request):
    source = tmp_path / "in.parquet"
    parquet.write_table(pa.Table.from_pylist(list(corpus.dialogues(800))), source)
    done = subprocess.run(
        [sys.executable, "-c", WITH_A_DEATH, tmp_path, learned],
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("worker-*"))) >= 2

    def parted(rows):
        findings = [
            (row["id"], f) for row in sorted(rows, key=lambda r: r["id"]) for f in row["findings"]
        ]
        exact = [(name, f["term"], f["status"], f["evidence"]) for name, f in findings]
        return exact, [f["confidence"] for _, f in findings]

    printed = mgt("extract", source, "--model", learned, "--format", "jsonl", "--device", "cpu")
    expected, confidences = parted(map(json.loads, printed.splitlines()))
    found, own = parted(parquet.read_table(tmp_path / "out").to_pylist())
    assert (found, len({name for name, *_ in found})) == (expected, 800)
    assert own == pytest.approx(confidences, abs=1.5e-4)  # they are rounded to four places
