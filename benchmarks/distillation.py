"""The fused head beside the same loss unfused."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from harness import OURS, Row, main, race
from torch import Tensor, nn
from torch.nn import functional as F

import compresslib as cl

TOKENS, WIDTH, WORDS = 4096, 768, 50_257


def torch_kl(student: Tensor, teacher: Tensor) -> Tensor:
    logs = student.log_softmax(-1), teacher.log_softmax(-1)
    return F.kl_div(*logs, reduction="batchmean", log_target=True)


def peak_mib(call: Callable[[], object], device: str) -> float:
    """The most that the call holds at once, beyond what there was before it."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    # The process's own peak, which unlike torch's counters sees every allocator.
    def mib(key: str) -> float:
        return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = mib("VmRSS")
    call()
    return mib("VmHWM") - before


def run(device: str) -> Iterator[Row]:
    ours, theirs = (nn.Linear(WIDTH, WORDS, bias=False, device=device) for _ in range(2))
    student, teacher = torch.randn(2, TOKENS, WIDTH, device=device)
    theirs.requires_grad_(False)
    student.requires_grad_()
    loss = cl.nn.DistillationLoss()

    def both_passes(forward: Callable[[], Tensor]) -> None:
        torch.autograd.grad(forward(), [student, ours.weight])

    forwards = {
        OURS: lambda: loss.through_heads(student, ours, teacher, theirs),
        "unfused, our KL": lambda: loss(ours(student), theirs(teacher)),
        "unfused, torch": lambda: torch_kl(ours(student), theirs(teacher)),
    }
    entrants = {who: partial(both_passes, forward) for who, forward in forwards.items()}
    peaks = {who: round(peak_mib(call, device)) for who, call in entrants.items()}
    print("peak MiB:", peaks)
    case = f"head, {TOKENS} x {WIDTH} x {WORDS}"
    yield race(case, entrants, device, rounds=9 if device == "cuda" else 3) | {"peak_mib": peaks}


if __name__ == "__main__":
    main(run)
