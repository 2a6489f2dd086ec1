"""Draws where a file's bytes and errors are."""

from pathlib import Path

from ..pipeline.report import Report
from ..pipeline.sizes import format_size
from ..storage.atomic import replacing
from ..storage.extras import require

_FORMATS = "png", "svg", "pdf"
_ROW_INCHES, _MOST_INCHES = 0.2, 200


def plot_report(report: Report, title: str, path: Path) -> None:
    if (kind := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        raise ValueError(f"cannot draw into {path}: name a .png, .svg or .pdf file")
    layers = report.layers
    names = [f"{layer.name or '(model)'}  {layer.method}" for layer in layers] + ["(the rest)"]
    rest = report.file_bytes - sum(layer.file_bytes for layer in layers)
    stored = [layer.file_bytes / 1024 for layer in layers] + [rest / 1024]
    saved = [(layer.uncoded_bytes - layer.file_bytes) / 1024 for layer in layers] + [0]
    errors = {row: 100 * layer.error for row, layer in enumerate(layers) if layer.error is not None}

    height = min(1.6 + _ROW_INCHES * len(names), _MOST_INCHES)
    figure = require("matplotlib.figure", "plot").Figure((11, height), layout="constrained")
    figure.suptitle(
        f"{title}: {format_size(report.file_bytes)}, {report.ratio:.1f}x smaller than float32",
        parse_math=False,
    )
    left, right = figure.subplots(1, 2, sharey=True)
    rows = range(len(names))
    left.barh(rows, stored, color="tab:blue", label="in the file")
    left.barh(rows, saved, left=stored, color="lightsteelblue", label="saved by Huffman coding")
    left.set_yticks(rows, names, fontsize=8, parse_math=False)
    left.set(xlabel="KiB", ylim=(len(names) - 0.5, -0.5))
    left.set_xlim(0, 1.04 * max(map(sum, zip(stored, saved, strict=True))))
    right.barh(list(errors), list(errors.values()), color="tab:orange")
    measured = "output" if report.samples else "weights"
    right.set(xlabel=f"Relative error of the layer's {measured}, %", xlim=(0, None))
    for axes in left, right:
        axes.grid(axis="x", alpha=0.3)
        axes.set_axisbelow(True)
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    with replacing(path) as file:
        figure.savefig(file, format=kind)
