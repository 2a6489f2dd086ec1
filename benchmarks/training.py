"""`fit` beside a hand-written loop, and a binary layer's training step beside plain PyTorch's."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from harness import OURS, Row, main, race
from torch import Tensor, nn
from torch.nn import functional as F

import compresslib as cl


def bare_loop(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for inputs, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def loops(device: str) -> Iterator[Row]:
    for size, width, steps in (32, 64, 100), (100, 256, 30), (200, 1024, 6):
        layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        model = nn.Sequential(*layers, nn.Linear(width, 10)).to(device)
        batches = [
            (torch.randn(size, 784, device=device), torch.randint(10, (size,), device=device))
            for _ in range(steps)
        ]
        entrants = {
            OURS: partial(cl.fit, copy.deepcopy(model), batches),
            "bare loop": partial(bare_loop, model, batches),
        }
        yield race(f"fit, batch {size}, 784-{width}-{width}-10", entrants, device, per=steps)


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
    yield from loops(device)
    yield from steps(device)


if __name__ == "__main__":
    main(run)
