"""The default optimizers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_DEFAULT_LR = 1e-3


def has_scheduler(optimizer: Optimizer) -> bool:
    return "initial_lr" in optimizer.param_groups[0]  # which every torch scheduler leaves


def adam(
    model: nn.Module,
    lr: float | None,
    weight_decay: float,
    factor: Callable[[Tensor], float] = lambda parameter: 1,
) -> Optimizer:
    """Each parameter's rate is `lr` times its `factor`, to the nearest power of two."""
    # As few groups as possible, since each takes a call of its own.
    alike: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in (p for p in model.parameters() if p.requires_grad):
        rate = (lr or _DEFAULT_LR) * 2.0 ** round(math.log2(factor(parameter)))
        alike.setdefault((rate, weight_decay * (parameter.dim() > 1)), []).append(parameter)
    if not alike:
        raise ValueError("the model has no parameter that requires a gradient")
    groups = [
        {"params": p, "lr": rate, "weight_decay": decay} for (rate, decay), p in alike.items()
    ]
    fused = all((p.is_cpu or p.is_cuda) and p.is_floating_point() for p in model.parameters())
    return torch.optim.AdamW(groups, fused=fused)
