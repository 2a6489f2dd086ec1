"""Keeps torch's global state from leaking into calibration, or out of it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..train.batches import plain_attention


@contextmanager
def neutral_modes(device: torch.device) -> Iterator[None]:
    """No gradients, autocast or inference mode. Leaving it restores all three."""
    default = torch.bfloat16 if device.type == "cpu" else torch.float16
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, default, False):
        yield


@contextmanager
def isolated(device: torch.device, seed: int) -> Iterator[None]:
    """Neutral modes, repeatable numbers, and every layer called by ordinary Python."""
    with ExitStack() as stack:
        stack.enter_context(neutral_modes(device))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        reseed(device, seed)
        cudnn = torch.backends.cudnn
        for flag, value in ("benchmark", False), ("deterministic", True):
            stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)
        stack.enter_context(plain_attention())
        if "torch._dynamo" in sys.modules:  # slow to import, and without it nothing is compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def reseed(device: torch.device, seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves other GPUs alone."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
