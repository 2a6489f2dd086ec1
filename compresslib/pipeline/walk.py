"""Visits a model's layers in running order, with the statistics of each one's inputs."""

from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..quantize.moments import Moments, segment_width
from ..quantize.objective import Objective, objective_from
from ..train.batches import samples_in
from ..train.padding import real_positions
from .batches import size_of
from .calibration import Calibration
from .layers import Layer
from .positions import InputRows, output_rows, pick_positions
from .survey import hooked
from .suspension import Pass

# Positions are sampled: this many of each sample, or more where that is too few for the layer.
_POSITIONS_PER_SAMPLE = 100
_POSITIONS_PER_COLUMN = 16
_FEWEST_POSITIONS = 20_000
_NARROW_SEGMENT = 128
# Where an embedding shares a head's weight, each column counts at least this much.
_LOOKUP_DAMPING = 0.01


@dataclass
class _Run:
    batch: Any
    student: Pass
    teacher: Pass | None


class Walk:
    """Runs each batch through `student` once, pausing before every layer of `alignments`.

    Whoever iterates may change each layer before going on. Where `student` is not the dense model,
    that runs beside it, and each objective asks for its outputs. Batches join as memory allows:
    late layers have small activations, and need the most samples. Several processes walk in step.

    Args:
        known: Layers whose statistics are not needed.
        within_blocks: Measure only raw second moments, and only near the diagonal.
    """

    def __init__(
        self,
        data: Calibration,
        batches: list[Any],
        student: nn.Module,
        alignments: Mapping[Layer, int],
        known: Container[Layer] = (),
        within_blocks: bool = False,
    ) -> None:
        self._data, self._queue, self._student = data, batches[::-1], student
        self._alignments = alignments  # a multiple of every block size that the layer may get
        self._known, self._within_blocks = known, within_blocks
        self._teacher = None if student is data.dense or within_blocks else data.dense
        self._generator = torch.Generator().manual_seed(data.seed)
        self._pending = dict.fromkeys(alignments)
        self._layers = {
            model.get_submodule(name): layer
            for model in (student, data.dense)
            for layer in alignments
            for name in layer.members.values()
        }
        self._runs: list[_Run] = []
        self._admitted_bytes = 0
        self._places = {name: place for place, name in enumerate(data.survey.held)}

    def __iter__(self) -> Iterator[tuple[Layer, Objective]]:
        for layer in list(self._pending):
            if layer.name in self._data.survey.read_directly:  # its inputs are partly out of sight
                yield self._finish(layer, self._moments(layer, False))
            elif layer.lookups == len(layer.members):
                del self._pending[layer]
                yield layer, self._lookup_objective(layer)
        yield from self._reused_layers()
        with ExitStack() as self._cleanup:
            self._cleanup.enter_context(hooked(self._layers, Pass.before_layer, Pass.after_layer))
            while self._pending and (reached := self._next_layer()):
                waiting = [run for run in self._runs if self._waits_at(run) is reached]
                yield self._finish(reached, self._measure(reached, waiting))
                for run in waiting if self._pending else ():
                    run.student.advance()
                self._runs = list(filter(self._goes_on, self._runs))
        for layer in list(self._pending):
            yield layer, Objective(layer.matrix())

    def _lookup_objective(self, layer: Layer) -> Objective:
        """An embedding has no inputs to measure: each of its columns counts alike."""
        if self._data.survey.held.keys().isdisjoint(layer.members.values()):
            return Objective(layer.matrix())
        matrix = layer.matrix()
        parts = matrix.split(self._moments(layer, False).segment, 1)
        identities = [torch.eye(part.shape[1], device=matrix.device) for part in parts]
        return Objective(matrix, identities, _LOOKUP_DAMPING, self._data.samples)

    def _place(self, name: str) -> int:
        # A layer that the survey never saw goes first, so that its batches catch up.
        return self._places.get(name, -1)

    def _next_layer(self) -> Layer | None:
        """The earliest that a batch of any process waits at."""
        own = self._earliest_waiting()
        names = [name for name in self._data.world.gather(own and own.name) if name is not None]
        earliest = min(names, key=self._place, default=None)
        return next((layer for layer in self._pending if layer.name == earliest), None)

    def _earliest_waiting(self) -> Layer | None:
        while self._runs or self._queue:
            if not self._runs:
                self._admit()
                continue
            layer = min(map(self._waits_at, self._runs), key=lambda at: self._place(at.name))
            ahead = list(self._data.survey.held.values())[max(0, self._place(layer.name)) :]
            if not self._has_room(held := max(ahead, default=0)):
                return layer
            while self._has_room(held):
                self._admit()
        return None

    def _waits_at(self, run: _Run) -> Layer:
        assert run.student.layer is not None
        return self._layers[run.student.layer]

    def _has_room(self, held: float) -> bool:
        """`held` is of the fullest point still to come, so that no batch ever has to leave."""
        if not self._queue:
            return False
        needed = held * (self._admitted_bytes + size_of(self._queue[-1]))
        return needed * (1 if self._teacher is None else 2) <= self._data.pass_memory

    def _start(self, model: nn.Module, batch: Any) -> Pass:
        started = Pass(
            model, partial(self._data.run, batch=batch), lambda m: self._layers[m] in self._pending
        )
        self._cleanup.callback(started.close)
        started.advance()
        return started

    def _admit(self) -> None:
        batch = self._queue.pop()
        teacher = None if self._teacher is None else self._start(self._teacher, batch)
        self._admitted_bytes += size_of(batch)
        if self._goes_on(run := _Run(batch, self._start(self._student, batch), teacher)):
            self._runs.append(run)

    def _goes_on(self, run: _Run) -> bool:
        """Frees the room of a run that has ended."""
        if run.student.layer is None:
            self._admitted_bytes -= size_of(run.batch)
            if run.teacher is not None:
                run.teacher.close()
        return run.student.layer is not None

    def _moments(self, layer: Layer, taught: bool) -> Moments:
        segment = segment_width(layer.columns, self._alignments[layer], self._data.memory)
        if self._within_blocks:
            block = self._alignments[layer]
            segment = min(layer.columns, -(-_NARROW_SEGMENT // block) * block)
        outputs = layer.rows if taught and segment == layer.columns and layer.groups == 1 else 0
        return Moments(layer.columns, segment, outputs, layer.module.weight.device)

    def _sample(
        self, module: nn.Module, inputs: Tensor, batch: Any, samples: int
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Some of the layer's input rows in a batch, of `samples` in all, and their positions.

        The groups of a convolution share a codebook and so one metric, to which each adds a row.
        """
        layer, rows = self._layers[module], InputRows(module, inputs)
        wanted = max(_POSITIONS_PER_COLUMN * layer.columns, _FEWEST_POSITIONS)
        count = samples_in(batch) * max(_POSITIONS_PER_SAMPLE, -(-wanted // samples))
        counted = real_positions(batch, rows.grid)
        positions = pick_positions(rows.grid, counted, -(-count // layer.groups), self._generator)
        return rows.at(positions).reshape(-1, layer.columns), positions

    def _measure(self, layer: Layer, waiting: list[_Run]) -> Moments:
        moments = self._moments(layer, self._teacher is not None)
        samples = sum(samples_in(run.batch) for run in waiting)
        # A known layer takes the same steps and draws, so that a resumed walk goes on the same.
        for run in waiting:
            assert run.student.layer is not None
            rows, positions = self._sample(
                run.student.layer, run.student.inputs, run.batch, samples
            )
            if len(moments.cross):
                rows = torch.cat([rows, self._dense_outputs(layer, run, rows, positions)], 1)
            if layer not in self._known:
                moments.add(rows, samples_in(run.batch))
        return moments

    def _dense_outputs(
        self, layer: Layer, run: _Run, rows: Tensor, positions: tuple[Tensor, ...]
    ) -> Tensor:
        """The teacher's outputs at `positions`, without bias."""
        teacher, outputs = run.teacher, []
        assert teacher is not None
        while teacher.layer is not None and self._layers[teacher.layer] is not layer:
            teacher.advance()
        if teacher.layer is None or teacher.inputs.shape != run.student.inputs.shape:
            return rows.float() @ layer.matrix().T  # the two models took different branches
        teacher.advance(lambda output: outputs.append(output_rows(layer.module, output)[positions]))
        bias = layer.bias
        return outputs[0].float() if bias is None else outputs[0].float() - bias.float()

    def _finish(self, layer: Layer, moments: Moments) -> tuple[Layer, Objective]:
        del self._pending[layer]
        if self._data.world.size > 1 and layer not in self._known:
            moments.pool(self._data.world.add_up)
        centred = layer.bias is not None or bool(self._data.survey.norms.get(layer.name))
        centred &= not (self._within_blocks or layer.tied or layer.shares_bias or layer.groups > 1)
        try:
            objective = objective_from(layer.matrix(), moments, centred)
        except FloatingPointError as error:
            raise ValueError(f"layer {layer.name!r}: {error}") from None
        if layer.lookups:
            objective.damping = max(objective.damping, _LOOKUP_DAMPING)
        return layer, objective

    def _reused_layers(self) -> Iterator[tuple[Layer, Objective]]:
        """A layer's first call need not be like its later ones, so these see all, while dense."""
        reused = self._data.survey.reused
        layers = [layer for layer in self._pending if layer.tied or layer.name in reused]
        samples = sum(map(samples_in, self._queue))
        most_bytes = min(self._data.world.gather(self._data.pass_memory)) // 2
        group: dict[Layer, Moments] = {}

        def record(module: nn.Module, inputs: Tensor) -> None:
            layer = self._layers[module]
            if layer in group and not isinstance(module, nn.Embedding):
                group[layer].add(self._sample(module, inputs, batch, samples)[0], 0)

        while layers:
            room = most_bytes
            while layers and room > 0:
                layer = layers.pop()
                moments = group[layer] = self._moments(layer, False)
                moments.samples = samples
                room -= moments.bytes_needed
            with hooked(self._layers, record):
                for batch in self._queue:
                    self._data.run(self._data.dense, batch)
            while group:
                yield self._finish(*group.popitem())
