"""Export to ONNX. torch exports the dense model, and each weight then gives way to its codes."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..nn.binary import BinaryLayer
from ..nn.codebook import CodebookLayer
from ..nn.swap import with_dense_layers
from .atomic import replacing
from .extras import require
from .manifest import qualified
from .onnx_weights import Prologue, narrowed

_OPSET = 18
_MOST_BYTES = (1 << 31) - (1 << 24)  # protobuf's limit, less room for the graph


def _batched(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.dim()]


def _export(plain: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any = None) -> Any:
    with torch.no_grad():
        plain(*args, **kwargs)  # a wrong example gets the model's own error, not the exporter's
    if dynamic_shapes is None:
        shapes = torch.export.ShapesCollection()
        for leaf in _batched((args, kwargs)):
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


def _repeated(inputs: Any, times: int) -> Any:
    return tree_map_only(Tensor, lambda t: torch.cat([t] * times) if t.dim() else t, inputs)


def _serves(program: Any, plain: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether the graph is right without its guards, which ONNX does not keep."""
    with contextlib.suppress(Exception), torch.no_grad():
        found = program.exported_program.module(check_guards=False).forward(*args, **kwargs)
        expected = tree_leaves(plain(*args, **kwargs))
        torch.testing.assert_close(
            tree_leaves(found), expected, rtol=1e-2, atol=1e-3, equal_nan=True
        )
        return True
    return False


def _with_true_batch(program: Any, plain: nn.Module, inputs: Any) -> Any:
    """torch may build the example's batch size into the graph, and still call it free."""
    batches = {len(leaf) for leaf in _batched(inputs)}
    if len(batches) != 1:
        return program
    batch, ranges = batches.pop(), program.exported_program.range_constraints.values()
    if all(sizes.upper > max(batch, 2) for sizes in ranges):  # no limit is below 2
        return program
    if batch == 1:  # which takes shortcuts, as in attention, that a pair of samples does not
        with contextlib.suppress(Exception):
            paired = _export(plain, *_repeated(inputs, 2))
            if all(_serves(paired, plain, *_repeated(inputs, times)) for times in (1, 3)):
                return paired
    if _serves(program, plain, *_repeated(inputs, 3)):
        return program
    # A runtime then refuses other sizes, where it would give a wrong result.
    for value in program.model.graph.inputs:
        if value.shape:
            value.shape = type(value.shape)([batch, *value.shape[1:]])
    return program


def _trace(plain: nn.Module, example: Any, dynamic_shapes: Any) -> Any:
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (example, {})
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    # Tensors that are one object would be taken for one input.
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
    program = _export(plain, args, kwargs, dynamic_shapes)
    return _with_true_batch(program, plain, (args, kwargs)) if dynamic_shapes is None else program


def _optimize(program: Any) -> None:
    program.optimize()
    # onnxscript names new constants after a node's input, and drops them if two nodes share it.
    graph = program.model.graph
    for node in graph:
        for value in node.inputs:
            if value is not None and value.const_value is not None and value.producer() is None:
                graph.register_initializer(value)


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
    _optimize(program)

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
        plain = with_dense_layers(model).eval()
        program = _trace(plain, example, dynamic_shapes)
        _shrink(program, model, plain.state_dict())
        tensors = program.model.graph.initializers.values()
        if sum(value.const_value.nbytes for value in tensors) > _MOST_BYTES:
            raise ValueError("the model's tensors are beyond the 2 GiB that one ONNX file can hold")
        # Stack traces would add bytes, and the paths of this machine.
        passes.ClearMetadataAndDocStringPass()(program.model)
        file.write(program.model_proto.SerializeToString())
