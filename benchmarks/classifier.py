"""Top-1 of an image classifier, and its KL divergence from the dense model. The cases:

dense   the model as it is; its logits are kept, and later cases give their KL from them
peer    torchao's 4-bit weights in the Linear layers, but for the classifier
8x      the whole file so many times smaller than float32
"""

import argparse
import random

import quality
import torch
from harness import Row
from torch import Tensor, nn

import compresslib as cl
from compresslib.cli.images import Preprocessing, find_images, image_batches
from compresslib.cli.labels import classes_of, labelled_images
from compresslib.cli.models import open_model
from compresslib.train.batches import default_forward, main_outputs


@torch.no_grad()
def logits_of(model: nn.Module, paths: list, preprocessing: Preprocessing) -> Tensor:
    batches = image_batches(paths, preprocessing, model)
    return torch.cat([main_outputs(default_forward(model, b))[0].float().cpu() for b in batches])


def measure(given: argparse.Namespace, case: str) -> Row:
    source = open_model(given.model, None)
    model = source.model.to(given.device)
    preprocessing = Preprocessing(**source.facts["preprocessing"])
    classes = classes_of(model, preprocessing, source.facts)
    paths, labels = (each[: given.evaluated] for each in labelled_images(given.validation, classes))
    if case == "dense":
        row = {"float32_bytes": quality.float32_bytes(model)}
    elif case == "peer":
        linear = [name for name, m in model.named_modules() if isinstance(m, nn.Linear)]
        model, row = quality.peer(model, given, linear[:-1])
    else:
        photos = find_images(given.calibration)
        photos = random.Random(0).sample(photos, min(len(photos), given.samples))
        batches = list(image_batches(photos, preprocessing, model))
        model, row = quality.compressed(model, batches, given, case)

    logits, file = logits_of(model, paths, preprocessing), quality.kept(given, "logits", ".pt")
    if case == "dense":
        torch.save(logits, file)
    elif file.exists() and len(dense := torch.load(file)[: len(logits)]) == len(logits):
        row["kl"] = round(float(cl.ops.distill_kl(logits, dense)), 5)
    right = int((logits.argmax(1) == torch.tensor(labels)).sum())
    return row | {"evaluated_on": len(paths), "top1": right / len(paths)}


if __name__ == "__main__":
    parser = quality.parser_for(
        __doc__,
        "google/vit-base-patch16-224",
        r"dense|peer|[\d.]+x",
        calibration="a folder of images",
        validation="class folders, or a file,label CSV",
    )
    parser.set_defaults(samples=1000, evaluated=1000)
    quality.main(measure, parser.parse_args())
