"""How closely, and how fast, a compressed model follows the dense one."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor, nn

from .. import ops
from ..train.batches import (
    Forward,
    classes_last,
    default_forward,
    device_of,
    each_batch,
    evaluating,
    main_outputs,
    map_tensors,
    samples_in,
)
from ..train.detectors import head_outputs, image_by_image, is_detector
from ..train.padding import real_positions
from .tables import Printable, table


@dataclass(repr=False)
class Comparison(Printable):
    """Accuracy and agreement are fractions. What could not be measured is None."""

    samples: int
    agreement: float | None  # of the two models' top classes
    kl: float | None  # KL(dense ‖ small), in nats
    relative_error: float | None
    dense_top1: float | None
    small_top1: float | None
    dense_latency_ms: float | None  # the median for a batch
    small_latency_ms: float

    def __rich__(self) -> RenderableType:
        rows = (
            ("Top-1", self.dense_top1, self.small_top1, "{:.1%}"),
            ("Agreement", None, self.agreement, "{:.1%}"),
            ("KL from dense", None, self.kl, "{:.4f}"),
            ("Output error", None, self.relative_error, "{:.1%}"),
            ("Time a batch", self.dense_latency_ms, self.small_latency_ms, "{:.2f} ms"),
        )
        cells = [
            (name, "" if dense is None else form.format(dense), form.format(small))
            for name, dense, small, form in rows
            if small is not None
        ]
        return table((f"{self.samples} samples", "Dense", "Compressed"), cells)


def _timed(model: nn.Module, forward: Forward, batch: Any) -> tuple[Tensor, float]:
    """The model's first output, with classes last, and the milliseconds that it took."""
    batch = map_tensors(torch.clone, batch)  # a model may change its input in place
    synchronize = torch.get_device_module(device_of(model)).synchronize
    synchronize()
    start = time.perf_counter()
    outputs = main_outputs(forward(model, batch))
    synchronize()
    elapsed = (time.perf_counter() - start) * 1000
    if not outputs:
        raise ValueError("the model returned no floating-point tensor to compare")
    output = classes_last(outputs[0].float())
    return output if output.dim() > 1 else output.reshape(-1, 1), elapsed


def _labels(batch: Any, logits: Tensor) -> Tensor | None:
    """Class indices, where the batch has one for each row of a classifier's logits."""
    if isinstance(batch, Mapping):
        labels = (
            batch.get("labels") if logits.dim() == 2 else None
        )  # a language model shifts its own
    else:
        labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    if not isinstance(labels, Tensor) or labels.is_floating_point() or logits.shape[-1] < 2:
        return None
    if labels.shape != logits.shape[:-1]:
        return None
    if (labels >= logits.shape[-1]).any():
        raise ValueError(
            f"a label is {int(labels.max())}, and the model has {logits.shape[-1]} classes"
        )
    return labels.to(logits.device)


def _sums(dense: Tensor, small: Tensor, batch: Any) -> dict[str, Tensor | int]:
    if dense.shape != small.shape:
        raise ValueError(
            f"the outputs differ in shape: {tuple(dense.shape)} and {tuple(small.shape)}"
        )
    if (real := real_positions(batch, dense.shape[:-1])) is not None:
        dense, small = dense[real], small[real]
    masked = dense.isinf() & (dense == small)
    sums: dict[str, Tensor | int] = {
        "error": (dense - small).masked_fill(masked, 0).double().square().sum(),
        "signal": dense.masked_fill(masked, 0).double().square().sum(),
    }
    if dense.shape[-1] > 1:
        sums["rows"] = dense[..., 0].numel()
        sums["agreeing"] = (dense.argmax(-1) == small.argmax(-1)).sum()
        sums["kl"] = ops.distill_kl(small, dense, reduction="sum")
    return sums


@torch.no_grad()
def compare(
    dense: nn.Module | None,
    small: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
) -> Comparison:
    """Run both models, in eval mode, on batches that calibration did not see.

    Top-1 needs (input, label) batches; negative labels are skipped. `dense` may be None.
    """
    if forward is None and is_detector(small):
        batches, forward = image_by_image(dense or small, batches), head_outputs
    models = {name: m for name, m in (("dense", dense), ("small", small)) if m is not None}
    times: dict[str, list[float]] = {name: [] for name in models}
    totals: dict[str, float] = defaultdict(float)
    with ExitStack() as modes:
        for model in models.values():
            modes.enter_context(evaluating(model))
        for batch in each_batch(batches):
            outputs = {}
            for name, model in models.items():
                for _ in range(1 if times[name] else 2):  # the first call pays for warming up
                    outputs[name], elapsed = _timed(model, forward or default_forward, batch)
                times[name].append(elapsed)
                if (labels := _labels(batch, outputs[name])) is not None:
                    totals[f"{name} right"] += int((outputs[name].argmax(-1) == labels).sum())
                    totals[f"{name} labelled"] += int((labels >= 0).sum())
            totals["samples"] += samples_in(batch)
            if dense is not None:
                theirs = outputs["dense"]
                for key, value in _sums(theirs, outputs["small"].to(theirs), batch).items():
                    totals[key] += float(value)
    if not totals["samples"]:
        raise ValueError("there are no batches to compare on")

    def share(part: str, whole: str) -> float | None:
        return totals[part] / totals[whole] if totals[whole] else None

    squared_error = share("error", "signal")
    return Comparison(
        samples=int(totals["samples"]),
        agreement=share("agreeing", "rows"),
        kl=share("kl", "rows"),
        relative_error=None if squared_error is None else squared_error**0.5,
        dense_top1=share("dense right", "dense labelled"),
        small_top1=share("small right", "small labelled"),
        dense_latency_ms=None if dense is None else median(times["dense"]),
        small_latency_ms=median(times["small"]),
    )
