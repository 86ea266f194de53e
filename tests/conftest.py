import inspect
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import simulation

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as the kernels are defined
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("corpus") and not os.environ.get("MGT_DATA"):
        pytest.skip("set MGT_DATA to the folder of the corpora")
    if item.get_closest_marker("simulated") and (reason := simulation.why_not()):
        pytest.skip(reason)


def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("simulated"):
        names = inspect.signature(pyfuncitem.obj).parameters
        simulation.call(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names})
        return True
    return None


@pytest.fixture
def data():
    return Path(os.environ["MGT_DATA"])


@pytest.fixture
def deterministic():
    """Also fills new tensors with NaN, which shows any element that a kernel fails to write."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
