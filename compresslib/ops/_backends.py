"""Chooses and loads the native libraries: one CPU tier, and CUDA where torch has it."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

TIERS = ("baseline", "avx2", "avx512")
LIBRARIES = Path(__file__).parent.parent / "_lib"


def supported_tiers() -> tuple[str, ...]:
    """The tiers that this processor can run, slowest first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    return TIERS[: TIERS.index(best) + 1] if best in TIERS else TIERS[:1]


def _choose_tier() -> str:
    ceiling = os.environ.get("COMPRESSLIB_ISA", "").lower() or TIERS[-1]
    if ceiling not in TIERS:
        raise ValueError(f"COMPRESSLIB_ISA is {ceiling!r}; choose from {', '.join(TIERS)}")
    return supported_tiers()[: TIERS.index(ceiling) + 1][-1]


def _direct_functions(library: Path) -> dict[str, Callable[..., Any]]:
    """Those of csrc/ops/direct.h: no ops before torch 2.16, or on a free-threaded Python."""
    with contextlib.suppress(ImportError):
        if spec := importlib.util.spec_from_file_location(f"{__package__}.direct", library):
            return vars(importlib.util.module_from_spec(spec))
    return {}


CPU_TIER = _choose_tier()
CUDA_BUILT = (LIBRARIES / "cuda.so").exists()
CUDA_LOADED = CUDA_BUILT and torch.version.cuda is not None

if not LIBRARIES.exists():
    raise ImportError(
        f"compresslib's kernels are not built in {LIBRARIES.parent}. Run `pip install -e .` there, "
        "or leave the source folder to use an installed copy."
    )
torch.ops.load_library(LIBRARIES / f"{CPU_TIER}.so")
DIRECT_FUNCTIONS = _direct_functions(LIBRARIES / f"{CPU_TIER}.so")
if CUDA_LOADED:
    torch.ops.load_library(LIBRARIES / "cuda.so")
