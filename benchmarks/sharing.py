"""Weight sharing at each number of bits: file size before and after Huffman coding, and top-1."""

import argparse
import json
import tempfile
from copy import deepcopy
from pathlib import Path

import torch
from harness import hardware

import compresslib as cl
from compresslib.cli.images import Preprocessing, find_images, image_batches
from compresslib.cli.labels import classes_of, labelled_images
from compresslib.cli.models import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a folder of images")
    parser.add_argument("validation", type=Path, help="class folders, or a file,label CSV")
    parser.add_argument("--model", default="timm/resnet50.tv_in1k")
    parser.add_argument("--bits", type=int, nargs="*", default=range(8, 0, -1))
    parser.add_argument("--calibrated-bits", type=int, nargs="*", default=[4, 3])
    parser.add_argument("--json", type=Path, help="write the results here")
    given = parser.parse_args()

    source = open_model(given.model, None)
    dense = source.model.to(memory_format=torch.channels_last)
    preprocessing = Preprocessing(**source.facts["preprocessing"])
    classes = classes_of(dense, preprocessing, source.facts)
    paths, labels = labelled_images(given.validation, classes)
    images = torch.cat(list(image_batches(paths, preprocessing, dense))).split(8)

    @torch.inference_mode()
    def predict(model: torch.nn.Module) -> torch.Tensor:
        return torch.cat([model(batch) for batch in images])

    def top1(logits: torch.Tensor) -> float:
        return round(100 * float((logits.argmax(1) == torch.tensor(labels)).double().mean()), 2)

    expected = predict(dense)
    results = {"hardware": hardware("cpu"), "model": given.model, "dense_top1": top1(expected)}
    rows = results["rows"] = []
    cases = [(bits, False) for bits in given.bits] + [(b, True) for b in given.calibrated_bits]
    for bits, calibrated in cases:
        data = image_batches(find_images(given.calibration), preprocessing, dense)
        small = cl.compress(dense, data if calibrated else None, method=cl.Shared(bits))
        with tempfile.TemporaryDirectory() as folder:
            cl.save(small, file := Path(folder, "model.safetensors"))
            logits, size = predict(cl.load(file, deepcopy(dense))), file.stat().st_size
        rows.append(
            {
                "bits": bits,
                "calibrated": calibrated,
                "uncoded_bytes": cl.report(small).uncoded_bytes,
                "file_bytes": size,
                "top1": top1(logits),
                "kl": round(float(cl.ops.distill_kl(logits, expected)), 5),
            }
        )
        print(rows[-1], flush=True)
        if given.json:
            given.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
