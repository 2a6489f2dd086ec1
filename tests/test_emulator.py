"""The CUDA kernels pass their tests on the host, and kernels with a fault in them do not."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build" / "native" / "tests" / "emulator"
CARDS = [("forward", "90"), ("reverse", "90"), ("reverse", "75")]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not BUILD.exists(), reason="build/native was not configured with CUDA"),
]


def emulate(*arguments, order="forward", architecture="90", target="emulator"):
    return subprocess.run(
        [ROOT / "tests" / "emulator" / "run.sh", "-q", "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env={
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
            "EMULATOR_ORDER": order,
            "EMULATOR_ARCHITECTURE": architecture,
            "EMULATOR_TARGET": target,
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def passes():
    """The emulator has one thread, so the passes run side by side."""
    with ThreadPoolExecutor() as pool:
        return {
            (order, architecture): pool.submit(
                emulate, "tests/kernels", order=order, architecture=architecture
            )
            for order, architecture in CARDS
        }


@pytest.mark.parametrize(("order", "architecture"), CARDS)
def test_the_cuda_kernels_pass(passes, order, architecture):
    result = passes[order, architecture].result()
    assert result.returncode == 0, result.stdout


def emulate_mutant(right, wrong, test):
    """Runs one test on the real KL kernels, but for one edit."""
    source = (ROOT / "csrc" / "cuda" / "kl.cu").read_text()
    assert source.count(right) == 1
    (BUILD / "mutant.cpp").write_text(source.replace(right, wrong))
    return emulate("-x", f"tests/kernels/test_kl.py::{test}", target="mutant")


def test_a_removed_barrier_is_caught():
    result = emulate_mutant("__syncthreads();", "", "test_a_mean_over_many_rows")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "but got nan" in result.stdout, result.stdout


def test_a_write_out_of_bounds_is_caught():
    result = emulate_mutant("loss[row] =", "loss[row] = loss[row + 1] =", "test_matches_float64")
    assert result.returncode != 0
    assert "heap-buffer-overflow" in result.stdout, result.stdout
    assert "WRITE of size 4" in result.stdout
