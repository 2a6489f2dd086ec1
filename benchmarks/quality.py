"""What the benchmarks of whole models share. Each case is a row, measured in a process of its own.

With `--json`, a run replaces the rows of its own cases and keeps the others.
"""

import argparse
import json
import multiprocessing
import re
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from harness import Row, hardware
from torch import nn

import compresslib as cl
from compresslib.pipeline.calibration import DEFAULT_MEMORY


def parser_for(description: str, model: str, cases: str, **data: str) -> argparse.ArgumentParser:
    """`cases` is a regular expression, and `data` names the positional paths."""

    def case(text: str) -> str:
        if not re.fullmatch(cases, text):
            raise ValueError(text)
        return text

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, meaning in data.items():
        parser.add_argument(name, type=Path, help=meaning)
    parser.add_argument("cases", nargs="+", type=case)
    parser.add_argument("--model", default=model)
    parser.add_argument("--samples", type=int, help="to calibrate on")
    parser.add_argument("--evaluated", type=int, help="the first samples, to evaluate on")
    parser.add_argument("--epochs", type=int, default=0, help="of distill, on the calibration data")
    parser.add_argument("--memory", default=DEFAULT_MEMORY, help="compress's cap")
    parser.add_argument("--keep", type=Path, default=Path("build/models"), help="for the files")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, help="write the results here")
    return parser


def kept(given: argparse.Namespace, case: str, suffix: str = ".safetensors") -> Path:
    given.keep.mkdir(parents=True, exist_ok=True)
    return given.keep / f"{Path(given.model).name}-{case}{suffix}"


def float32_bytes(model: nn.Module) -> int:
    return cl.report(model).float32_bytes


@contextmanager
def costed(row: Row, step: str) -> Iterator[None]:
    """The peak is the whole process's, up to the end of the step."""
    start, cpu_start = time.perf_counter(), time.process_time()
    yield
    row[step] = {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(time.process_time() - cpu_start, 1),
        "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
    }


def compressed(
    dense: nn.Module,
    batches: Sequence[Any],
    given: argparse.Namespace,
    case: str,
    **target: Any,
) -> tuple[nn.Module, Row]:
    """The model as `load` rebuilds it from its file. A case such as 8x needs no `target`."""
    row: Row = {}
    target = target or {"ratio": float(case.removesuffix("x"))}
    with costed(row, "compress"):
        small = cl.compress(dense, batches, memory=given.memory, progress=True, **target)
    if given.epochs:
        with costed(row, "distill"):
            history = cl.distill(small, dense, batches, epochs=given.epochs)
        row["distill"] |= {"losses": history.held_out_losses, "kept_epoch": history.kept_epoch}
    cl.save(small, file := kept(given, case))
    with costed(row, "load"):
        loaded = cl.load(file).to(given.device)
    size, samples = file.stat().st_size, cl.report(loaded).samples
    ratio = round(float32_bytes(dense) / size, 2)
    return loaded, {"file_bytes": size, "ratio": ratio, "calibrated_on": samples, **row}


def peer(
    model: nn.Module, given: argparse.Namespace, names: Sequence[str]
) -> tuple[nn.Module, Row]:
    """torchao's 4-bit weights for the named Linear layers, saved and reloaded as it documents.

    Its CPU kernel is made for bfloat16, so the rest of the model takes that dtype.
    """
    import torchao
    from torchao.prototype.quantization.int4.inference_workflow import (
        Int4ChooseQParamsAlgorithm,
        PrototypeInt4WeightOnlyConfig,
    )

    dense_bytes, row = float32_bytes(model), dict[str, Any]()
    config = PrototypeInt4WeightOnlyConfig(128, Int4ChooseQParamsAlgorithm.HQQ, False)
    with costed(row, "compress"):
        torchao.quantization.quantize_(model.bfloat16(), config, lambda _, name: name in names)
    torch.save(model.state_dict(), file := kept(given, "peer", ".pt"))
    model.load_state_dict(torch.load(file, weights_only=True), assign=True)
    weights = [model.get_submodule(name).weight for name in names]
    packed = sum(weight.qdata.nbytes + weight.scale_and_zero.nbytes for weight in weights)
    return model, {
        "method": f"torchao {torchao.__version__}, int4 in groups of 128 by HQQ, bfloat16",
        "file_bytes": (size := file.stat().st_size),
        "ratio": round(dense_bytes / size, 2),
        "bits": round(8 * packed / sum(weight.numel() for weight in weights), 3),
        **row,
    }


def _measured(measure: Callable[..., Row], given: argparse.Namespace, case: str) -> list[Row]:
    torch.manual_seed(0)
    row = {"model": given.model, "case": case, "threads": torch.get_num_threads()}
    return [hardware(given.device), row | measure(given, case)]


def main(measure: Callable[..., Row], given: argparse.Namespace) -> None:
    """`measure(given, case)` returns a row."""
    for case in given.cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            machine, row = pool.submit(_measured, measure, given, case).result()
        print(json.dumps(row, indent=1), flush=True)
        if given.json:
            old = json.loads(given.json.read_text())["rows"] if given.json.exists() else []
            rows = {(each["model"], each["case"]): each for each in [*old, row]}
            results = {"hardware": machine, "rows": list(rows.values())}
            given.json.write_text(json.dumps(results, indent=1) + "\n")
