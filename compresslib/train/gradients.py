"""Adds up the gradients of all processes."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from .world import World


class GradientPool:
    """One exchange a step carries all that the processes must agree on.

    A process may have had fewer batches than the others, or none, and a batch may leave some
    parameters unused.
    """

    def __init__(self, world: World, parameters: Sequence[Tensor], accumulate: int) -> None:
        self._world, self._parameters = world, [p for p in parameters if p.requires_grad]
        dtype = reduce(torch.promote_types, (p.dtype for p in self._parameters), torch.float32)
        sizes = [parameter.numel() for parameter in self._parameters]
        others = [2 * accumulate * world.size, len(sizes), 1]
        self._flat = torch.zeros(sum(sizes + others), dtype=dtype, device=world.device)
        *self._gradients, losses, self._used, self._flag = self._flat.split(sizes + others)
        self._losses, self._counted = losses.view(2, accumulate, world.size)

    @torch.no_grad()
    def add_up(self, losses: list[Tensor], flag: bool) -> tuple[list[float], bool]:
        """Returns the losses of all processes, and whether any raised the flag."""
        self._flat.zero_()
        for parameter, slot in zip(self._parameters, self._gradients, strict=True):
            if parameter.grad is not None:
                slot.view(parameter.shape).copy_(parameter.grad.to_dense())
        self._used.copy_(torch.tensor([p.grad is not None for p in self._parameters]))
        for place, loss in enumerate(losses):
            self._losses[place, self._world.rank] = loss
            self._counted[place, self._world.rank] = 1
        self._flag.fill_(flag)
        self._world.add_up([self._flat])

        for parameter, slot, used in zip(
            self._parameters, self._gradients, self._used.tolist(), strict=True
        ):
            if used:
                parameter.grad = torch.empty_like(parameter).copy_(slot.view(parameter.shape))
        return self._losses[self._counted != 0].tolist(), bool(self._flag)
