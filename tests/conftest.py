import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

from compresslib.ops._backends import DIRECT_FUNCTIONS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulator", help="library whose emulated CUDA kernels replace the CPU's")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is skipped without one")
    config.addinivalue_line("markers", "slow: runs once; not in other tiers, emulator or sanitizer")
    if library := config.getoption("--emulator"):
        with warnings.catch_warnings(action="ignore"):
            torch.ops.load_library(library)
        DIRECT_FUNCTIONS.clear()  # they would reach the CPU's kernels, not the emulator's


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """One set of cases for the CPU tiers, the emulator (which poses as the CPU) and a GPU."""
    return request.param


@pytest.fixture
def natively(request):
    """For cases that every CPU tier should run, but that are too large to emulate."""
    if request.config.getoption("--emulator"):
        pytest.skip("too large for the emulator")


@pytest.fixture
def six_threads():
    """Enough to split a product both ways, whatever the machine has."""
    threads = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(threads)
