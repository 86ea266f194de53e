import pytest
import torch

from mgt import InputError
from mgt.nn.devices import choose_device


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that cannot run")
def test_a_gpu_that_is_listed_but_cannot_run_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device(None).type == "cpu"
    assert "device cuda cannot be used" in caplog.text
    with pytest.raises(InputError, match="device cuda cannot be used"):
        choose_device("cuda")
