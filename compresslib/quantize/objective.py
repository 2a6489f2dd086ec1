"""What a layer's quantized weights should be close to, and in which sense."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .moments import Moments
from .products import times

# With fewer rows than this, even the mean of the inputs is mostly noise.
_FEWEST_ROWS = 8
_ROWS_PER_COLUMN = 4


@dataclass
class Objective:
    """Minimise the sum over rows r of (target_r - q_r) H (target_r - q_r)."""

    target: Tensor
    hessians: Sequence[Tensor] = ()  # H, as `times` takes it
    damping: float = 0.0  # to add to its diagonal
    samples: int = 0
    silent_inputs: int = 0
    # Where a bias can take up the mean error: the mean input, and what it should map to.
    means: tuple[Tensor, Tensor] | None = None
    scarce: bool = False  # fewer rows than columns: most directions of the input went unseen
    assumed: bool = False  # H is a guess, and no later layer will repair this one's errors

    def bias_shift(self, quantized: Tensor) -> Tensor:
        if self.means is None:
            return quantized.new_zeros(len(quantized))
        return self.means[1] - quantized @ self.means[0]

    def _energy(self, rows: Tensor) -> Tensor:
        rows = rows / self.target.abs().max().clamp_min(1e-30)
        return (rows * times(rows, self.hessians).add(rows, alpha=self.scarce * self.damping)).sum()

    @cached_property
    def _signal(self) -> Tensor:
        return self._energy(self.target).clamp_min(1e-30)

    def relative_error(self, quantized: Tensor) -> float:
        """The root mean square of the output's error over that of the output."""
        return (self._energy(self.target - quantized) / self._signal).clamp_min(0).sqrt().item()


def cholesky(covariance: Tensor, damping: float) -> Tensor:
    """The lower factor after adding `damping`, or more where rounding left it indefinite."""
    while True:
        damped = covariance.clone()
        damped.diagonal().add_(damping)
        if damping > len(covariance):  # past this it dominates, so a failure is a real fault
            return torch.linalg.cholesky(damped)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return lower
        damping *= 10


def objective_from(weight: Tensor, moments: Moments, centred: bool) -> Objective:
    """The objective for `weight` (rows, columns) on the inputs that `moments` has seen.

    Where `moments` also holds the outputs of the dense model, without bias, the target moves to
    undo the errors of the layers before. `centred` says that a bias will take up the mean error.
    """
    if moments.count < _FEWEST_ROWS:
        return Objective(weight)
    moments.finish(centred)
    columns = weight.shape[1]
    input_mean = moments.mean[:columns]
    variances = torch.cat([covariance.diagonal() for covariance in moments.inputs])
    if not (variances.isfinite().all() and moments.output_variance.isfinite()):
        raise FloatingPointError("calibration gives it values that are NaN, infinite or too large")
    silent = int((variances <= 1e-10 * input_mean.square()).sum())
    if silent == columns:
        return Objective(weight)
    unit = variances.mean()
    hessians = [covariance.div_(unit) for covariance in moments.inputs]

    target, output_mean = weight, weight @ input_mean
    scarcity = moments.segment / moments.count
    few = scarcity * _ROWS_PER_COLUMN > 1
    if len(moments.cross):
        cross, mapped = moments.cross / unit, times(weight, hessians)
        # Outputs that the inputs do not explain at all belong to other rows, as after a top-k.
        if ((2 * cross - mapped) * weight).sum() > 0.05 * moments.output_variance / unit:
            lower = cholesky(hessians[0], max(1.0, scarcity) if few else 0.05)
            target = weight + torch.cholesky_solve((cross - mapped).T, lower).T
            output_mean = moments.mean[columns:]
    damping = 0.2 * max(1.0, scarcity) if few else 0.01
    means = (input_mean, output_mean) if centred else None
    return Objective(target, hessians, damping, moments.samples, silent, means, scarcity > 1)
