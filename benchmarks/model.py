"""A saved image model beside its own dense form: inference, a training step, and memory."""

import copy
import itertools
import multiprocessing
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from harness import OURS, Row, main, race
from torch import Tensor, nn
from torch.nn import functional as F

import compresslib as cl

LAYOUTS = {"channels-last": torch.channels_last, "NCHW": torch.contiguous_format}


def images(batch: int, layout: str, device: str = "cpu") -> Tensor:
    return torch.randn(batch, 3, 224, 224, device=device).contiguous(memory_format=LAYOUTS[layout])


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    optimizer.zero_grad()
    F.cross_entropy(model(batch), torch.arange(len(batch), device=batch.device)).backward()
    optimizer.step()


def race_model(name: str, small: nn.Module, device: str) -> Iterator[Row]:
    for layout, memory_format in LAYOUTS.items():
        models = {OURS: copy.deepcopy(small), "dense": cl.decompress(small)}
        for model in models.values():
            model.to(device, memory_format=memory_format).eval()
        for size in 1, 32:
            batch = images(size, layout, device)
            calls = {key: torch.no_grad()(partial(model, batch)) for key, model in models.items()}
            actual, expected = (call() for call in calls.values())
            # By default a GPU rounds the dense model's convolutions to TF32.
            tolerance = (3e-4 if device == "cpu" else 2e-2) * float(expected.abs().max())
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
            yield race(f"{name} {layout} batch {size}", calls, device)
        for size in 2, 16:
            batch = images(size, layout, device)
            calls = {
                key: partial(train, model.train(), torch.optim.SGD(model.parameters(), 1e-6), batch)
                for key, model in models.items()
            }
            yield race(f"{name} {layout} training step, batch {size}", calls, device)


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@torch.no_grad()
def memory(architecture: str, file: Path) -> Row:
    """MiB in a process that has just imported its libraries, loads the model and runs it."""
    import timm

    with torch.device("meta"):
        model = timm.create_model(architecture)
    before = resident_mib("RssAnon")
    if file.suffix == ".pt":
        model.load_state_dict(torch.load(file), assign=True)
    else:
        model = cl.load(file, model)
    model.eval()
    for _ in range(10):
        model(images(1, "channels-last"))
    tensors = itertools.chain(model.parameters(), model.buffers())
    return {
        "tensors": round(sum(tensor.untyped_storage().nbytes() for tensor in tensors) / 2**20, 2),
        "private_growth": round(resident_mib("RssAnon") - before, 1),
        "peak_resident": round(resident_mib("VmHWM"), 1),
    }


def run(device: str, file: str) -> Iterator[Row]:
    small = cl.load(file)
    architecture = small.pretrained_cfg["architecture"]
    yield from race_model(architecture, small, device)
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes,
    ):
        files = {OURS: Path(file), "dense": Path(folder, "dense.pt")}
        torch.save(cl.decompress(small).state_dict(), files["dense"])
        mib = {key: processes.submit(memory, architecture, f).result() for key, f in files.items()}
    print("MiB:", mib)
    yield {"case": f"{architecture} memory", "mib": mib}


if __name__ == "__main__":
    main(run, file="a timm model that compresslib saved")
