"""The export command."""

import re
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ..storage import container
from ..storage.dense_export import export_dense
from ..storage.files import load
from ..storage.onnx_export import export_onnx
from ..train.batches import default_forward, takes
from ..train.progress import say
from .models import is_published, open_model, open_published
from .pretrained import main_input, text_batch

_TEXT_SHAPE = [2, 8]  # both stay free, which a size of 1 would not


def _parse_shape(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d*([,x][1-9]\d*)*", text.replace(" ", "")):
        raise ValueError(f"--input-shape takes sizes such as 1,3,224,224, not {text!r}")
    return [int(size) for size in re.split("[,x]", text)]


def _to_onnx(file: Path, output: Path, name: str | None, input_shape: str | None) -> None:
    facts = container.read(file)[0].facts
    shape = _parse_shape(input_shape) if input_shape else None
    source = None
    if name:
        source = open_model(name, None)
    elif "architecture" not in facts:
        if not is_published(facts.get("origin", "")):
            raise ValueError(f"{file} does not name an architecture; pass --model")
        source = open_published(facts["origin"])
    model: Any = load(file, source.model if source else None).eval()
    facts, lengths = (source.facts if source else {}) | facts, None
    if is_text := main_input(model) == "input_ids":
        shape = shape or _TEXT_SHAPE
    elif shape is None:
        if "input_size" not in facts.get("preprocessing", {}):
            raise ValueError(f"{file} does not say what its input is; pass --input-shape")
        shape = [1, *facts["preprocessing"]["input_size"]]

    dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
    example: Any = torch.zeros(shape, dtype=next(dtypes, torch.float32))
    try:
        if is_text:
            example = text_batch(model, example.long())
            example |= {"use_cache": False} if takes(model, "use_cache") else {}
            free = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
            lengths = {key: None if key == "use_cache" else free for key in example}
        with torch.no_grad():
            default_forward(model, example)
    except (RuntimeError, AssertionError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"the model does not run on an input of shape {shape}: {error}") from None
    export_onnx(model, example, output, dynamic_shapes=lengths)


def export(
    file: Annotated[Path, typer.Argument(help="A compressed model.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .onnx or dense .safetensors file to write.")
    ],
    model: Annotated[
        str | None, typer.Option(help="For ONNX: the architecture, unless the file names it.")
    ] = None,
    input_shape: Annotated[
        str | None, typer.Option(help="For ONNX: such as 1,3,224,224, unless the file says.")
    ] = None,
) -> None:
    """Write ONNX, in which codes stay integers, or an ordinary dense state dict."""
    if output.exists() and output.samefile(file):
        raise ValueError(f"the output {output} would overwrite the compressed model")
    if output.suffix.lower() == ".onnx":
        _to_onnx(file, output, model, input_shape)
    elif output.suffix.lower() == ".safetensors":
        export_dense(file, output)
    else:
        raise ValueError(f"cannot tell the format of {output}: name a .onnx or .safetensors file")
    say(f"Wrote {output}")
