"""Running means and covariances of a layer's inputs and outputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from .products import row_products

_STRIP = 256
_TRANSPOSED_ROWS = 256  # at a time, to stay in cache
_PENDING_ROWS = 2048
_ALWAYS_WHOLE = 1024
_BYTES_PER_ENTRY = 48  # a covariance and its factors are about six copies, in half of the memory


def segment_width(columns: int, alignment: int, memory: int) -> int:
    """Very wide layers keep covariances within segments only, or memory would grow as columns²."""
    entries = max(_ALWAYS_WHOLE**2, memory // _BYTES_PER_ENTRY)
    if columns**2 <= entries:
        return columns
    return min(columns, max(1, entries // columns // alignment) * alignment)


class Moments:
    """Accumulates rows of inputs x, and optionally of the outputs y that they should give.

    After `finish`, the attributes hold means and covariances in place of sums.
    """

    def __init__(self, columns: int, segment: int, outputs: int, device: torch.device) -> None:
        self.columns, self.segment = columns, segment
        self.samples = self.count = 0
        widths = [min(segment, columns - start) for start in range(0, columns, segment)]
        self.mean = torch.zeros(columns + outputs, device=device)  # of x, then of y
        self.inputs = [torch.zeros(width, width, device=device) for width in widths]
        self.cross = torch.zeros(outputs, columns, device=device)
        self.output_variance = torch.zeros((), device=device)  # summed over outputs
        self._origin: Tensor | None = None
        self._pending: list[Tensor] = []
        self._flushed = 0

    @property
    def bytes_needed(self) -> int:
        return 4 * self.columns * (self.segment + _PENDING_ROWS)

    def add(self, rows: Tensor, samples: int) -> None:
        """Each row is an x followed by its y."""
        self.samples += samples
        self.count += len(rows)
        self._pending.append(rows)
        if self.count - self._flushed >= _PENDING_ROWS:
            self._flush()

    def _flush(self) -> None:
        if self.count == self._flushed:
            return
        # One row for each coordinate, which is the layout that the products are fastest in.
        values = self.mean.new_empty(len(self.mean), self.count - self._flushed)
        for part, rows in zip(
            values.split(list(map(len, self._pending)), 1), self._pending, strict=True
        ):
            for start in range(0, len(rows), _TRANSPOSED_ROWS):
                some = slice(start, start + _TRANSPOSED_ROWS)
                part[:, some] = rows[some].T
        self._pending, self._flushed = [], self.count
        if self._origin is None:
            # Sums about a first estimate of the mean do not cancel when the mean is taken off.
            self._origin = values.mean(1)
        values -= self._origin[:, None]
        self.mean += values.sum(1)
        inputs, outputs = values[: self.columns], values[self.columns :]
        self.cross += row_products(inputs, outputs).T
        self.output_variance += outputs.square().sum()
        for sums, part in zip(self.inputs, inputs.split(self.segment), strict=True):
            for start in range(0, len(sums), _STRIP):  # the lower triangle, for half of the work
                strip = slice(start, start + _STRIP)
                sums[start:, strip] += row_products(part[start:], part[strip])

    def pool(self, add_up: Callable[[list[Tensor]], None]) -> None:
        """Take in the rows of other processes. `add_up` sums tensors over all of them, in place."""
        self._flush()
        count, offset = self.count, self.mean / max(self.count, 1)
        own_mean = offset if self._origin is None else self._origin + offset
        totals = self.mean.new_tensor([count, self.samples], dtype=torch.float64)
        add_up([totals, sums := own_mean.double() * count])
        self.count, self.samples = map(int, totals.tolist())
        self._flushed, self._origin = self.count, (sums / max(self.count, 1)).float()
        # From sums about this process's origin to sums about the common mean.
        self._add_outer(offset, -count)
        self._add_outer(own_mean - self._origin, count)
        self.mean.zero_()
        add_up([*self.inputs, self.cross, self.output_variance])

    def finish(self, centred: bool) -> None:
        """Turn the sums into covariances, or into raw second moments unless `centred`."""
        self._flush()
        assert self._origin is not None
        offset = self.mean / self.count
        self.mean = self._origin + offset
        self.inputs = [(sums.tril() + sums.tril(-1).T).div_(self.count) for sums in self.inputs]
        self.cross /= self.count
        self.output_variance /= self.count
        self._add_outer(offset, -1)
        if not centred:
            self._add_outer(self.mean, 1)

    def _add_outer(self, vector: Tensor, times: int) -> None:
        inputs, outputs = vector[: self.columns], vector[self.columns :]
        for covariance, part in zip(self.inputs, inputs.split(self.segment), strict=True):
            covariance.addr_(part, part, alpha=times)
        self.cross.addr_(outputs, inputs, alpha=times)
        self.output_variance += times * outputs.square().sum()
