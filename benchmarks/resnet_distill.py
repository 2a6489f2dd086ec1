"""What two epochs of `distill` do for a ResNet-18 clustered without data, and for saved models."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from harness import hardware

import compresslib as cl
from compresslib.cli.evaluation import ImageEvaluation
from compresslib.cli.images import Preprocessing, find_images, image_batches
from compresslib.cli.models import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a folder of images")
    parser.add_argument("validation", type=Path, help="class folders, or a file,label CSV")
    parser.add_argument("files", type=Path, nargs="*", help="compressed models to distil as well")
    parser.add_argument("--model", default="timm/resnet18.tv_in1k")
    given = parser.parse_args()
    source = open_model(given.model, None)
    dense, preprocessing = source.model, Preprocessing(**source.facts["preprocessing"])
    evaluation = ImageEvaluation(given.validation, dense, preprocessing, source.facts, True)
    batches = list(image_batches(find_images(given.calibration), preprocessing, dense))
    students = {"PQ(4, 256), no data": cl.compress(dense, method=cl.PQ(4, 256))}
    students |= {file.name: cl.load(file) for file in given.files}
    dense.to(memory_format=torch.channels_last)

    def measure(student: torch.nn.Module) -> dict:
        with tempfile.TemporaryDirectory() as folder:
            cl.save(student, file := Path(folder, "student.safetensors"))
            found = evaluation.run(dense, cl.load(file).to(memory_format=torch.channels_last))[0]
            return {"file_bytes": file.stat().st_size, "kl": found.kl, "top1": found.small_top1}

    rows = {}
    for name, student in students.items():
        before, start = measure(student.to(memory_format=torch.channels_last)), time.process_time()
        history = cl.distill(student, dense, batches, epochs=2)
        rows[name] = {
            "cpu_seconds": round(time.process_time() - start),
            "held_out_losses": history.held_out_losses,
            "kept_epoch": history.kept_epoch,
            "before": before,
            "after": measure(student),
        }
    print(json.dumps({"hardware": hardware("cpu"), "model": given.model, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
