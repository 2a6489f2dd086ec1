"""`fit` and `distill` beside hand-written loops, and a binary layer's step beside PyTorch's."""

import copy
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from distillation import torch_kl
from harness import OURS, Call, Row, main, race
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import compresslib as cl

# Batch size, width and steps. On a GPU the first is bound by Python and the second by its kernels.
PERCEPTRONS = {
    "cpu": [(32, 64, 200), (100, 256, 60), (200, 800, 10)],
    "cuda": [(32, 64, 100), (1024, 2048, 60)],
}
ROUNDS = {"cpu": 27, "cuda": 5}  # with fewer, a shared processor hides a difference of 5%


def perceptron(width: int, device: str) -> nn.Module:
    layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 10)).to(device)


def bare_fit(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for inputs, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def bare_distill(student: nn.Module, teacher: nn.Module, batches, epochs: int, kl) -> None:
    optimizer = torch.optim.Adam(student.parameters(), 1e-4, fused=True)
    for _ in range(epochs):
        for batch in batches:
            inputs = batch if isinstance(batch, Tensor) else batch[0]
            with torch.no_grad():
                targets = teacher(inputs)
            optimizer.zero_grad()
            kl(student(inputs), targets).backward()
            optimizer.step()


def waits_for_gpu(call: Call) -> int:
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        call()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def race_loops(
    case: str, entrants: dict[str, Call], device: str, steps: int, epochs: int = 1
) -> Row:
    row = race(case, entrants, device, steps * epochs, ROUNDS[device] // epochs)
    if device == "cuda":
        row |= {"steps": steps, "waits": waits_for_gpu(entrants[OURS])}
        print(f"    the host waits {row['waits']} times in {steps} steps")
    return row


def fits(device: str) -> Iterator[Row]:
    for size, width, steps in PERCEPTRONS[device]:
        model, inputs = perceptron(width, device), torch.randn(steps, size, 784, device=device)
        batches = list(zip(inputs, torch.randint(10, (steps, size), device=device), strict=True))
        entrants = {
            OURS: partial(cl.fit, copy.deepcopy(model), batches),
            "bare loop": partial(bare_fit, model, batches),
        }
        yield race_loops(f"fit, batch {size}, width {width}", entrants, device, steps)


def distillations(device: str) -> Iterator[Row]:
    for size, width, steps in PERCEPTRONS[device]:
        teacher, student = perceptron(width * 3 // 2, device), perceptron(width, device)
        stored = list(torch.randn(steps, size, 784, device=device))
        pairs = [(inputs, torch.randint(10, (size,))) for inputs in stored]
        # A loader hides that its batches repeat, so the teacher runs as often as in the bare loop.
        cases = [
            ("same work", DataLoader(stored, None), 1, {"hold_out": False, "logits": True}),
            ("defaults, a loader", DataLoader(stored, None), 1, {}),
            ("defaults, a loader of pairs", DataLoader(pairs, None), 1, {}),
            ("defaults, a list, 3 epochs", stored, 3, {}),
        ]
        for name, batches, epochs, options in cases[: 2 if device == "cuda" else None]:
            bare = partial(bare_distill, epochs=epochs)
            entrants = {
                who: partial(run, copy.deepcopy(student), teacher, batches)
                for who, run in {
                    OURS: partial(cl.distill, epochs=epochs, lr=1e-4, **options),
                    "bare loop": partial(bare, kl=torch_kl),
                    "bare loop, our KL": partial(bare, kl=cl.ops.distill_kl),
                }.items()
            }
            case = f"distill, batch {size}, width {width}, {name}"
            yield race_loops(case, entrants, device, steps, epochs)


def signs(values: Tensor) -> Tensor:
    return values + (values.sign() - values).detach()


def plain_forward(dense: nn.Module, activations: bool, input: Tensor) -> Tensor:
    """The usual BinaryConnect layer, in PyTorch's own operations."""
    weight = dense.weight
    scales = weight.detach().abs().mean(tuple(range(1, weight.dim())), keepdim=True)
    weight = weight + (scales * weight.sign() - weight).detach()
    input = signs(F.hardtanh(input)) if activations else input
    return torch.func.functional_call(dense, {"weight": weight}, input)


def both_passes(forward, input: Tensor, weight: Tensor, autocast: bool) -> None:
    with torch.autocast(input.device.type, torch.bfloat16, autocast):
        output = forward(input)
    torch.autograd.grad(output, [input, weight], output.detach())


def steps(device: str) -> Iterator[Row]:
    cases = {
        "Linear 200x1024x1024": (nn.Linear(1024, 1024), torch.randn(200, 1024)),
        "3x3 16x128x16x16": (
            nn.Conv2d(128, 128, 3, padding=1).to(memory_format=torch.channels_last),
            torch.randn(16, 16, 16, 128).permute(0, 3, 1, 2),
        ),
    }
    for name, (dense, input) in cases.items():
        dense, input = dense.to(device), input.to(device).requires_grad_()
        for activations in False, True:
            layer = cl.binarize(dense, activations=activations)
            forwards = {
                OURS: (layer, layer.latent),
                "plain binary": (partial(plain_forward, dense, activations), dense.weight),
                "float": (dense, dense.weight),
            }
            for autocast in False, True:
                entrants = {
                    who: partial(both_passes, forward, input, weight, autocast)
                    for who, (forward, weight) in forwards.items()
                }
                details = " XNOR" * activations + (" bfloat16" if autocast else " float32")
                yield race(name + details, entrants, device)


def run(device: str) -> Iterator[Row]:
    yield from fits(device)
    yield from distillations(device)
    yield from steps(device)


if __name__ == "__main__":
    main(run)
