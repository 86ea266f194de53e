import re
import runpy
from pathlib import Path

import pytest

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
