import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_wheel_built_from_the_sdist_runs_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert any(name.endswith("csrc/tiles.h") for name in sdist.getnames())
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name for path in site.iterdir() if not path.suffix} == {"lattice_attn", "mgt"}
    program = """
import pathlib, lattice_attn.backends.fused, mgt.cli.main, mgt.dialogue.settings
assert pathlib.Path(lattice_attn.__file__).is_relative_to(pathlib.Path.cwd())
assert (mgt.dialogue.settings.RECIPES / "paper.toml").is_file()
mgt.cli.main.main()
"""
    arguments = ["extract", ROOT / "examples" / "consultation.txt", "--format", "html"]
    assert b"<mark" in subprocess.check_output(
        [sys.executable, "-c", program, *arguments], cwd=site
    )
