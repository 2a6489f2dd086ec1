"""The default optimizers."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch._C._autograd import _profiler_enabled
from torch.optim import AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_DEFAULT_LR = 1e-3


def has_scheduler(optimizer: Optimizer) -> bool:
    return "initial_lr" in optimizer.param_groups[0]  # which every torch scheduler leaves


class _FusedAdamW(AdamW):
    """For plain parameters of one device and dtype."""

    @cached_property
    def _one(self) -> Tensor:
        """On the CPU a number would be made a tensor anew for each parameter."""
        return self.param_groups[0]["params"][0].new_ones((), dtype=torch.float32)

    def bare_step(self) -> None:
        """`step` without the Python around its kernel, which takes a tenth of a small step."""
        if _global_optimizer_pre_hooks or _profiler_enabled():
            self.step()
            return
        work = []
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            states = [self.state[p] for p in parameters]
            if not all(states):  # torch checks a parameter's first gradient, and makes its state
                self.step()
                return
            if parameters:
                work.append((group, parameters, states))
        with torch.no_grad():
            for group, parameters, states in work:
                steps = [state["step"] for state in states]
                torch._foreach_add_(steps, [self._one] * len(steps))
                torch._fused_adamw_(
                    parameters,
                    [p.grad for p in parameters],
                    [state["exp_avg"] for state in states],
                    [state["exp_avg_sq"] for state in states],
                    [],
                    steps,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=False,
                )
        for hook in _global_optimizer_post_hooks.values():  # one of which clips latent weights
            hook(self, (self,), {})


def stepper(optimizer: Optimizer) -> Callable[[], object]:
    return optimizer.bare_step if isinstance(optimizer, _FusedAdamW) else optimizer.step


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
    kinds = {(type(p), p.device, p.dtype) for members in alike.values() for p in members}
    bare = fused and len(kinds) == 1 and kinds.pop()[0] is nn.Parameter
    return (_FusedAdamW if bare else AdamW)(groups, fused=fused)
