"""distill_kl, forward and backward, against eager PyTorch, torch.compile and Liger."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from harness import OURS, Call, Row, graphed, main, race
from torch import Tensor
from torch.nn import functional as F

from compresslib.ops import distill_kl

Loss = Callable[[Tensor, Tensor], Tensor]
TEMPERATURE = 2.0
L2_BYTES = 50e6

# Shape (the classes are on axis 1), dtype, and whether to race the peers that must compile first.
CASES = {
    "cpu": [
        ((256, 1000), torch.float32, True),
        ((512, 32_000), torch.float32, True),
        ((512, 32_000), torch.bfloat16, True),
        ((2, 256_000), torch.float32, False),
        ((65_536, 10), torch.float32, False),
        ((8192, 100), torch.float16, False),
        ((8, 21, 128, 128), torch.float32, False),
        ((2, 32_000, 128), torch.float32, False),
    ],
    "cuda": [
        ((4096, 128_256), torch.bfloat16, True),
        ((4096, 50_257), torch.bfloat16, False),
        ((4096, 32_000), torch.float32, False),
        ((8, 128_256), torch.bfloat16, False),
        ((65_536, 1000), torch.float16, False),
        ((256, 1000), torch.float32, False),
        ((1_048_576, 10), torch.float32, False),
        ((16, 150, 128, 128), torch.bfloat16, False),
    ],
}


def eager(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = (F.log_softmax(logits / TEMPERATURE, 1) for logits in (student, teacher))
    positions = student.numel() // student.shape[1]
    return F.kl_div(log_q, log_p, reduction="sum", log_target=True) * (TEMPERATURE**2 / positions)


def liger(student: Tensor, teacher: Tensor) -> Tensor:
    from liger_kernel.ops.kl_div import LigerKLDivLossFunction

    log_q, log_p = (F.log_softmax(logits / TEMPERATURE, 1) for logits in (student, teacher))
    return LigerKLDivLossFunction.apply(log_q, log_p, "batchmean", True) * TEMPERATURE**2


def step(loss: Loss, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    value = loss(student, teacher)
    return value.detach(), torch.autograd.grad(value, student)[0]


def verify(losses: dict[str, Loss], student: Tensor, teacher: Tensor) -> None:
    value, gradient = step(eager, student.detach().float().requires_grad_(), teacher.float())
    for name, loss in losses.items():
        if name != OURS and student.dtype != torch.float32:
            continue  # the peers round their log-probabilities to 16 bits
        result = step(loss, student, teacher)
        assert abs(result[0] - value) <= 3e-4 * value, f"{name} gives another loss"
        error = (result[1] - gradient).abs().max()
        allowed = max(3e-4, torch.finfo(student.dtype).eps) * gradient.abs().max() + 6e-8
        assert error <= allowed, f"{name} gives another gradient"


def measure(shape: tuple[int, ...], dtype: torch.dtype, compiled: bool, device: str) -> list[Row]:
    losses: dict[str, Loss] = {
        OURS: partial(distill_kl, temperature=TEMPERATURE, dim=1),
        "eager": eager,
    }
    if compiled:
        losses["torch.compile"] = torch.compile(eager, dynamic=False)
        if device == "cuda" and find_spec("liger_kernel"):
            losses["liger"] = liger

    def draw() -> tuple[Tensor, Tensor]:
        teacher = 3 * torch.randn(shape, device=device, dtype=dtype)
        return (teacher + torch.randn_like(teacher)).requires_grad_(), teacher

    inputs = [draw()]
    verify(losses, *inputs[0])
    case = f"{' x '.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    calls: dict[str, Call] = {
        name: partial(step, loss, *inputs[0]) for name, loss in losses.items()
    }
    if device == "cpu":
        return [race(case, calls, device)]

    # Both inputs are read twice and the gradient is written: the traffic of 2.5 copies.
    source = torch.randn(inputs[0][1].numel() * 5 // 2, device=device, dtype=dtype)
    if source.nbytes > 4 * L2_BYTES:
        calls["copy of as many bytes"] = partial(torch.empty_like(source).copy_, source)
        return [race(case, calls, device)]
    inputs += [draw() for _ in range(min(int(4 * L2_BYTES / source.nbytes), 40))]
    graphs = {
        name: graphed(partial(step, loss, *logits) for logits in inputs)
        for name, loss in losses.items()
    }
    return [race(case, calls, device), race(f"{case}, graphed", graphs, device, per=len(inputs))]


def run(device: str) -> Iterator[Row]:
    for case in CASES[device]:
        yield from measure(*case, device)


if __name__ == "__main__":
    main(run)
