"""`distill` beside a hand-written loop, and the fused head beside the same loss unfused."""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from harness import OURS, Row, main, race
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import compresslib as cl

TOKENS, WIDTH, WORDS = 4096, 768, 50_257


def torch_kl(student: Tensor, teacher: Tensor) -> Tensor:
    logs = student.log_softmax(-1), teacher.log_softmax(-1)
    return F.kl_div(*logs, reduction="batchmean", log_target=True)


def bare_loop(student: nn.Module, teacher: nn.Module, batches, epochs: int, kl) -> None:
    optimizer = torch.optim.Adam(student.parameters(), 1e-4, fused=True)
    for _ in range(epochs):
        for batch in batches:
            with torch.no_grad():
                targets = teacher(batch)
            optimizer.zero_grad()
            kl(student(batch), targets).backward()
            optimizer.step()


def perceptron(width: int) -> nn.Module:
    layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 10))


def loops(device: str) -> Iterator[Row]:
    for size, width, steps in (32, 64, 200), (100, 256, 60), (200, 800, 10):
        teacher, student = perceptron(width * 3 // 2).to(device), perceptron(width).to(device)
        stored = list(torch.randn(steps, size, 784, device=device))
        # A loader hides that its batches repeat, so the teacher runs as often as in the bare loop.
        for name, batches, epochs, options in (
            ("same work", DataLoader(stored, None), 1, {"hold_out": False, "logits": True}),
            ("defaults, a loader", DataLoader(stored, None), 1, {}),
            ("defaults, a list, 3 epochs", stored, 3, {}),
        ):
            ours = partial(cl.distill, epochs=epochs, lr=1e-4, **options)
            bare = partial(bare_loop, epochs=epochs)
            entrants = {
                who: partial(run, copy.deepcopy(student), teacher, batches)
                for who, run in {
                    OURS: ours,
                    "bare loop": partial(bare, kl=torch_kl),
                    "bare loop, our KL": partial(bare, kl=cl.ops.distill_kl),
                }.items()
            }
            yield race(f"batch {size}, width {width}, {name}", entrants, device, steps * epochs)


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


def heads(device: str) -> Iterator[Row]:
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


def run(device: str) -> Iterator[Row]:
    yield from loops(device)
    yield from heads(device)


if __name__ == "__main__":
    main(run)
