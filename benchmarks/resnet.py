"""The main job through the command line, timed against dense forward passes over its images."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import hardware

from compresslib.cli.images import Preprocessing, find_images, image_batches
from compresslib.cli.models import open_model


def command(*arguments: object) -> dict:
    line = [sys.executable, "-m", "compresslib", *map(str, arguments), "--json", "--device", "cpu"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


@torch.inference_mode()
def forward_seconds(name: str, folder: Path) -> float:
    """One channels-last pass over the decoded images, at the fastest of three batch sizes."""
    source = open_model(name, None)
    model = source.model.to(memory_format=torch.channels_last)
    preprocessing = Preprocessing(**source.facts["preprocessing"])
    images = torch.cat(list(image_batches(find_images(folder), preprocessing, model)))
    images = images.contiguous(memory_format=torch.channels_last)
    times = []
    for size in 4, 8, 32:
        start = time.perf_counter()
        for batch in images.split(size):
            model(batch)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a folder of images")
    parser.add_argument("validation", type=Path, help="class folders, or a file,label CSV")
    parser.add_argument("--model", default="timm/resnet18.tv_in1k")
    parser.add_argument("--size", default="1.54MiB")
    parser.add_argument("--output", type=Path, help="keep the compressed model here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file, start = given.output or Path(folder, "model.safetensors"), time.perf_counter()
        command(
            "compress", given.model, "--data", given.calibration, "--size", given.size, "-o", file
        )
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        results = {"file_bytes": file.stat().st_size, "seconds": seconds, "peak_gib": peak}
        results["forward_passes"] = seconds / forward_seconds(given.model, given.calibration)
        results |= command("evaluate", file, "--data", given.validation)
    print(json.dumps({"hardware": hardware("cpu"), "model": given.model, **results}, indent=1))


if __name__ == "__main__":
    main()
