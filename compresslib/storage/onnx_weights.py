"""ONNX nodes that rebuild a weight from the few bytes that stand for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..nn.binary import BinaryLayer
from ..nn.codebook import CodebookLayer
from ..nn.layer import CompressedLayer, groups_of
from ..quantize.methods import code_bits
from .extras import require

_FEWEST_TO_NARROW = 128  # values; the node that widens them takes bytes too


class Prologue:
    """Nodes that compute weights from constants. A runtime folds them when it loads the file."""

    def __init__(self, graph: Any) -> None:
        self._ir, self._graph = require("onnx_ir", "onnx"), graph
        self.nodes: list[Any] = []

    def constant(self, name: str, values: Any) -> Any:
        if isinstance(values, Tensor):
            values = values.detach().cpu().contiguous()
        tensor = self._ir.tensor(np.array(values, np.int64) if isinstance(values, list) else values)
        tensor.name = name
        value = self._ir.val(name, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        self.nodes.append(self._ir.node(operator, inputs, attributes))
        self.nodes[-1].outputs[0].name = f"compresslib.{len(self.nodes)}"
        return self.nodes[-1].outputs[0]

    def cast(self, value: Any, dtype: Any) -> Any:
        return value if value.dtype == dtype else self.apply("Cast", value, to=int(dtype))

    def decode(self, name: str, layer: CodebookLayer | BinaryLayer, dtype: Any) -> Any:
        """The layer's weight: its codes look up the table, and each row is scaled."""
        indices, table, scales = _factors(layer)
        codes, places = _packed(indices, len(table))
        index = self.constant(f"{name}.codes", codes)
        if places > 1:
            shifts = torch.arange(0, 8, 8 // places, dtype=torch.uint8)
            index = self.apply("Unsqueeze", index, self.constant(f"{name}.axis", [2]))
            index = self.apply(
                "BitShift", index, self.constant(f"{name}.shifts", shifts), direction="RIGHT"
            )
            levels = torch.tensor(1 << 8 // places, dtype=torch.uint8)
            index = self.apply("Mod", index, self.constant(f"{name}.levels", levels))
        index = self.cast(index, self._ir.DataType.INT32)
        rows = self.apply("Gather", self.floats(f"{name}.codebook", table, dtype), index)
        rows = self.apply("Flatten", rows)
        if codes.shape[1] * places * table.shape[1] > layer.columns:
            bounds = {"starts": [0], "ends": [layer.columns], "axes": [1]}
            rows = self.apply(
                "Slice", rows, *(self.constant(f"{name}.{key}", v) for key, v in bounds.items())
            )
        rows = self.apply("Mul", rows, self.floats(f"{name}.scales", scales[:, None], dtype))
        shape = layer.weight_shape
        if type(layer).weight_of is not CompressedLayer.weight_of:  # its inputs come first
            groups = groups_of(layer)
            by_group = self.constant(f"{name}.groups", [groups, shape[1], shape[0] // groups, -1])
            rows = self.apply("Transpose", self.apply("Reshape", rows, by_group), perm=[0, 2, 1, 3])
        return self.apply("Reshape", rows, self.constant(f"{name}.shape", [*shape]))

    def floats(self, name: str, values: Tensor, dtype: Any) -> Any:
        return self.cast(self.constant(name, narrowed(values)), dtype)


def narrowed(values: Tensor) -> Tensor:
    """In 16 bits, where that loses nothing."""
    if values.is_floating_point() and values.numel() >= _FEWEST_TO_NARROW:
        for dtype in values.dtype, torch.float16, torch.bfloat16:
            if dtype.itemsize == 2 and torch.equal(values.to(dtype).to(values.dtype), values):
                return values.to(dtype)
    return values


def _factors(layer: CodebookLayer | BinaryLayer) -> tuple[Tensor, Tensor, Tensor]:
    """Indices, the table that they point into, and row scales."""
    if isinstance(layer, CodebookLayer):
        return layer.indices(), layer.codewords, layer.scales
    scales = layer.packed().scale
    return layer.indices(), scales.new_tensor([[1], [-1]]), scales


def _packed(indices: Tensor, levels: int) -> tuple[Tensor, int]:
    """Whole bytes or 16-bit integers, and how many indices each holds."""
    if levels > 256:
        return indices.short(), 1
    places = 1 << (8 // code_bits(levels)).bit_length() - 1
    groups = F.pad(indices.byte(), (0, -indices.shape[1] % places)).unflatten(1, (-1, places))
    shifts = torch.arange(0, 8, 8 // places, dtype=torch.uint8, device=indices.device)
    return (groups << shifts).sum(2, dtype=torch.uint8), places
