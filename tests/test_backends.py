"""A process loads one CPU tier, so the others are tested in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from compresslib.ops._backends import CPU_TIER, supported_tiers

ROOT = Path(__file__).parent.parent


def python(tier, *arguments):
    environment = os.environ | {"COMPRESSLIB_ISA": tier}
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("tier", [tier for tier in supported_tiers() if tier != CPU_TIER])
def test_kernels_at_the_other_tiers(tier):
    result = python(tier, "-m", "pytest", "-q", "tests/kernels", "-m", "not slow and not gpu")
    assert result.returncode == 0, result.stdout + result.stderr


def test_doctor_names_the_tier_and_why_others_are_off():
    result = python("baseline", "-m", "compresslib", "doctor")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "baseline is active" in result.stdout
    assert "avx2 is" in result.stdout
    assert "CUDA: " in result.stdout
    assert "assign on cpu: matches its reference" in result.stdout


def test_an_unknown_tier_is_refused():
    assert "COMPRESSLIB_ISA is 'avx9'" in python("avx9", "-c", "import compresslib").stderr
