"""Times loading a file of a timm model, and checks its ONNX export on a folder of images."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime
import timm
import torch
from harness import hardware

import compresslib as cl
from compresslib.cli.images import Preprocessing, find_images, image_batches
from compresslib.storage import container


def load_milliseconds(file: Path, architecture: dict, device: str) -> float:
    with torch.device(device):
        skeleton = timm.create_model(architecture["name"], num_classes=architecture["classes"])
    start = time.perf_counter()
    cl.load(file, skeleton)
    return round(1000 * (time.perf_counter() - start), 1)


@torch.no_grad()
def check_export(file: Path, folder: Path, preprocessing: Preprocessing) -> dict:
    model = cl.load(file).eval()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        cl.export_onnx(model, torch.zeros(1, *preprocessing.input_size), path)
        session, size = onnxruntime.InferenceSession(path), path.stat().st_size
    pairs = [
        (model(batch), torch.tensor(session.run(None, {"x": batch.numpy()})[0]))
        for batch in image_batches(find_images(folder), preprocessing, model)
    ]
    ours, theirs = map(torch.cat, zip(*pairs, strict=True))
    return {
        "onnx_bytes": size,
        "images": len(ours),
        "same_predictions": int((ours.argmax(1) == theirs.argmax(1)).sum()),
        "largest_logit_difference": float((ours - theirs).abs().max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("images", type=Path, nargs="?", help="without it, only loading is timed")
    given = parser.parse_args()
    facts = container.read(given.file)[0].facts
    results = {"hardware": hardware("cpu"), "file_bytes": given.file.stat().st_size}
    if given.images:
        results |= check_export(given.file, given.images, Preprocessing(**facts["preprocessing"]))
    else:
        for device in "cpu", "meta":
            times = [load_milliseconds(given.file, facts["architecture"], device) for _ in range(9)]
            results[f"load_ms_{device}"] = {"first": times[0], "median": statistics.median(times)}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
