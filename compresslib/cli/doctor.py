"""The doctor command."""

import os
from importlib import import_module

import torch
import typer

from ..ops import _backends as backends

FAMILIES = ("assign", "kl", "codebook", "binary")


def _cpu_status() -> str:
    supported, reasons = backends.supported_tiers(), []
    for tier in backends.TIERS:
        if tier not in supported:
            held = "ATEN_CPU_CAPABILITY" in os.environ
            reasons.append(
                f"{tier} is {'off by ATEN_CPU_CAPABILITY or ' * held}not in this processor"
            )
        elif supported.index(tier) > supported.index(backends.CPU_TIER):
            reasons.append(f"{tier} is off by COMPRESSLIB_ISA")
    return "; ".join(
        [f"{backends.CPU_TIER} is active on {torch.get_num_threads()} threads", *reasons]
    )


def _cuda_status() -> str:
    if torch.version.cuda is None:
        return "not active: this torch is built without CUDA"
    if not backends.CUDA_BUILT:
        return (
            "not active: compresslib was built without it, so GPU tensors take the slow PyTorch "
            "references; install it again with nvcc 12.4 or later on the PATH"
        )
    if not torch.cuda.is_available():
        return "not active: the library is built and loaded, but torch sees no GPU"
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "active on " + ", ".join(f"{card.name} (sm_{card.major}{card.minor})" for card in cards)


def doctor() -> None:
    """Say which back ends are active, and check each kernel against its reference."""
    print(f"torch {torch.__version__}\nCPU: {_cpu_status()}\nCUDA: {_cuda_status()}")
    gpus = range(
        torch.cuda.device_count() if backends.CUDA_LOADED and torch.cuda.is_available() else 0
    )
    failed = False
    for device in torch.device("cpu"), *(torch.device("cuda", index) for index in gpus):
        for family in FAMILIES:
            try:
                import_module(f"..ops.{family}", __package__).self_check(device)
                print(f"{family} on {device}: matches its reference")
            except (AssertionError, RuntimeError) as error:
                failed = True
                print(f"{family} on {device}: FAILED: {error}")
    if failed:
        raise typer.Exit(1)
