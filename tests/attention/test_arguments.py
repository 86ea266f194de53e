import subprocess
import sys
from unittest import mock

import pytest
import torch

from lattice_attn import Layout, lattice_attention
from lattice_attn.backends import choice
from tests.attention.cases import needs_triton

LAYOUT = Layout.sequence(1, 5)
ROWS, TABLE = torch.zeros(5, 2, 4), torch.zeros(9, 2, 4)
GOOD = {"q": ROWS, "k": ROWS, "v": ROWS, "table": TABLE, "layout": LAYOUT}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": TABLE[:7]}, "table has 7 rows of distances but layout.radius is 4"),
        ({"table": TABLE[:8]}, r"table has shape \[8, 2, 4\] but must be \[2r \+ 1, 2, 4\]"),
        ({"layout": Layout.sequence(1, 5, position="fourpos")}, r"must be \[1, 1, 2r \+ 1, 2, 4\]"),
        ({"q": ROWS[None]}, r"q has shape .* \[tokens, heads, dim\]"),
        ({"layout": Layout.sequence(1, 4)}, "q has 5 tokens but layout has 4"),
        ({"k": ROWS[:4]}, "k has shape"),
        ({"v": ROWS.half()}, "v is torch.float16 but q is torch.float32"),
        ({"q": ROWS.long()}, "q must be a floating-point tensor"),
        ({"k": ROWS.to("meta")}, "k is on meta but q is on cpu"),
        ({"layout": LAYOUT.to("meta")}, "layout is on meta"),
        ({"layout": None}, "layout must be a Layout"),
        ({"content_bias": torch.zeros(4)}, "content_bias has shape"),
        ({"table": None, "position_bias": ROWS[0]}, "position_bias has no effect"),
        ({"dropout_p": 1.5}, "dropout_p must be between 0 and 1"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lattice_attention(**GOOD | change)


@needs_triton
def test_a_forced_backend_says_why_it_cannot_run(monkeypatch):
    def refuses(reason, dtype=torch.float32):
        with pytest.raises(RuntimeError, match=reason):
            lattice_attention(*[ROWS.to(dtype)] * 3, None, LAYOUT, backend="triton")

    refuses("q is torch.float64", torch.float64)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    refuses("interpreter gets bfloat16 wrong", torch.bfloat16)
    monkeypatch.delenv("TRITON_INTERPRET")
    refuses("q is on cpu.*TRITON_INTERPRET")
    monkeypatch.setattr(choice, "HAS_TRITON", False)
    refuses("not installed")


@needs_triton
def test_a_triton_that_cannot_build_its_launcher_is_passed_over(monkeypatch):
    import triton

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    broken = mock.Mock(**{"get_current_target.side_effect": RuntimeError("no Python.h")})
    monkeypatch.setattr(triton.runtime.driver, "_active", broken)
    with pytest.warns(UserWarning, match="C compiler"):
        assert "no Python.h" in choice._why_not_on_gpu.__wrapped__(torch.device("cuda"))


def test_it_trains_without_triton_and_knows_no_text():
    program = """
import sys
sys.modules["triton"] = None
import torch, lattice_attn
layer = lattice_attn.LatticeAttention(8, 2)
layer(torch.ones(1, 3, 8), lattice_attn.Layout.sequence(1, 3)).sum().backward()
print(sorted({"mgt", "jieba", "kernels", "transformers"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
