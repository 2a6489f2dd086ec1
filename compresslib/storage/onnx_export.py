"""Export to ONNX. torch exports the dense model, and each weight then gives way to its codes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..nn.binary import BinaryLayer
from ..nn.codebook import CodebookLayer
from ..nn.swap import decompress
from .architectures import require
from .atomic import replacing
from .manifest import qualified
from .onnx_weights import Prologue, narrowed

_OPSET = 18
_MOST_BYTES = (1 << 31) - (1 << 24)  # protobuf's limit, less room for the graph


def _trace(plain: nn.Module, example: Any, dynamic_shapes: Any) -> Any:
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (example, {})
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    # Tensors that are one object would be taken for one input.
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    with torch.no_grad():
        plain(*args, **kwargs)  # a wrong example gets the model's own error, not the exporter's
    if dynamic_shapes is None:
        shapes = torch.export.ShapesCollection()
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and leaf.dim():
                shapes[leaf] = {0: torch.export.Dim.AUTO}
        dynamic_shapes = shapes.dynamic_shapes(plain, args, kwargs)
    return torch.onnx.export(
        plain,
        args,
        kwargs=kwargs,
        dynamic_shapes=dynamic_shapes,
        opset_version=_OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    )


def _shrink(program: Any, model: nn.Module, state: dict[str, Tensor]) -> None:
    """Optimize the graph, and replace every tensor that has a smaller form."""
    graph = program.model.graph
    layers = {
        qualified(name, "weight"): layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, CodebookLayer | BinaryLayer)
    }
    values = {
        name: graph.initializers.pop(name)
        for name, tensor in state.items()
        if name in graph.initializers and (name in layers or narrowed(tensor).dtype != tensor.dtype)
    }
    # As inputs they are safe from the optimizer, which would fold them into other tensors.
    for value in values.values():
        value.const_value = None
        graph.inputs.append(value)
    program.optimize()

    prologue = Prologue(graph)
    for name, value in values.items():
        graph.inputs.remove(value)
        if not (value.uses() or value.is_graph_output()):
            continue
        if name in layers:
            weight = prologue.decode(name, layers[name], value.dtype)
        else:
            weight = prologue.floats(f"{name}.narrow", state[name], value.dtype)
        weight.type, weight.shape, weight.name = value.type, value.shape, name
        value.replace_all_uses_with(weight, replace_graph_outputs=True)
    graph.extend(prologue.nodes)
    graph.sort()


def export_onnx(
    model: nn.Module, example: Any, path: str | os.PathLike[str], *, dynamic_shapes: Any = None
) -> None:
    """Write `model`, in eval mode, as one ONNX file in which codes stay integers.

    Args:
        example: An input: a tensor, a tuple of arguments or a dict of keyword arguments.
        dynamic_shapes: As in `torch.export`. By default the first dimension of each input is
            free, where the model allows it.
    """
    require("onnxscript", "onnx")
    passes = require("onnx_ir.passes.common", "onnx")
    with replacing(Path(path)) as file:
        plain = decompress(model).eval()
        program = _trace(plain, example, dynamic_shapes)
        _shrink(program, model, plain.state_dict())
        tensors = program.model.graph.initializers.values()
        if sum(value.const_value.nbytes for value in tensors) > _MOST_BYTES:
            raise ValueError("the model's tensors are beyond the 2 GiB that one ONNX file can hold")
        # Stack traces would add bytes, and the paths of this machine.
        passes.ClearMetadataAndDocStringPass()(program.model)
        file.write(program.model_proto.SerializeToString())
