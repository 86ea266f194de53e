import re
import runpy
from itertools import islice
from pathlib import Path

import pytest

from mgt import read_dialogues

ROOT = Path(__file__).parent.parent


def printed(name, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / name))
    return capsys.readouterr().out


@pytest.mark.parametrize("name", ["attention_function.py", "convert_encoder.py", "patch_flat.py"])
def test_examples_report_no_difference(name, capsys, monkeypatch):
    assert float(printed(name, capsys, monkeypatch).split()[-1]) < 1e-4


def test_the_consultation_example(capsys, monkeypatch):
    assert "8 turns" in printed("consultation.py", capsys, monkeypatch)


def test_the_readmes_python_runs():
    names = {}
    for block in re.findall(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL
    ):
        exec(block, names)
    assert names["x"].grad.isfinite().all()


@pytest.mark.simulated
def test_a_consultation_goes_through_the_compiled_kernels():
    from examples.compiled_kernels import errors

    (dialogue,) = read_dialogues(ROOT / "examples" / "consultation.txt")
    assert max(errors(dialogue).values()) < 2**-7


@pytest.mark.simulated
@pytest.mark.corpus
def test_cmdd_goes_through_the_compiled_kernels(data):
    from examples.compiled_kernels import errors

    for dialogue in islice(read_dialogues(data / "cmdd" / "dev.zip"), 5):
        assert max(errors(dialogue).values()) < 2**-7
