"""Box AP of a transformers detector, and the whole job on an untrained Mask R-CNN. The cases:

dense      the model as it is
10x        the whole file so many times smaller than float32
maskrcnn   torchvision's, at 26x: compress, distill, save, load and inference. It has no AP.

The evaluation folder has images/, classes.txt, and for each image a file in labels/ with a line
for each box: class, centre x, centre y, width and height, as shares of the image.
"""

import argparse
import random
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import quality
import torch
import torchvision
import transformers
from harness import Row
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.transforms.functional import resize, to_tensor

import compresslib as cl
from compresslib.cli.images import find_images, read_image
from compresslib.cli.models import open_model


def true_boxes(folder: Path, path: Path, size: tuple[int, int]) -> list[tuple[int, list[float]]]:
    boxes = []
    for line in (folder / "labels" / f"{path.stem}.txt").read_text().splitlines():
        label, *shares = line.split()
        x, y, width, height = (float(s) * side for s, side in zip(shares, size * 2, strict=True))
        boxes.append((int(label), [x - width / 2, y - height / 2, width, height]))
    return boxes


def as_coco(boxes: list[dict], images: int, classes: int) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(images)],
        "categories": [{"id": index} for index in range(classes)],
        "annotations": [
            box | {"id": number, "area": box["bbox"][2] * box["bbox"][3], "iscrowd": 0}
            for number, box in enumerate(boxes, 1)
        ],
    }
    coco.createIndex()
    return coco


@torch.no_grad()
def average_precision(model: Any, processor: Any, folder: Path, count: int) -> Row:
    names = (folder / "classes.txt").read_text().splitlines()
    paths, truth, found = find_images(folder / "images")[:count], [], []
    for index, path in enumerate(paths):
        image = read_image(path)
        for label, box in true_boxes(folder, path, image.size):
            truth.append({"image_id": index, "category_id": label, "bbox": box})
        outputs = model(**processor(image, return_tensors="pt").to(model.device))
        (result,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        boxes = torchvision.ops.box_convert(result["boxes"], "xyxy", "xywh")
        for score, label, box in zip(result["scores"], result["labels"], boxes, strict=True):
            if (name := model.config.id2label[int(label)]) in names:
                place = {"image_id": index, "category_id": names.index(name)}
                found.append(place | {"bbox": box.tolist(), "score": float(score)})
    with redirect_stdout(sys.stderr):
        scores = COCOeval(*(as_coco(b, len(paths), len(names)) for b in (truth, found)), "bbox")
        scores.evaluate()
        scores.accumulate()
        scores.summarize()
    ap, ap50 = (round(100 * float(value), 2) for value in scores.stats[:2])
    return {"evaluated_on": len(paths), "ap": ap, "ap50": ap50}


def photos(given: argparse.Namespace) -> list[Any]:
    paths = find_images(given.calibration)
    chosen = random.Random(0).sample(paths, min(len(paths), given.samples))
    return [resize(read_image(path), given.side, max_size=2 * given.side) for path in chosen]


@torch.no_grad()
def untrained_mask_rcnn(images: list[torch.Tensor], side: int) -> nn.Module:
    """Its BatchNorms are fitted to the images, or its activations would grow with every block."""
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, min_size=side, box_score_thresh=0.0
    )
    torch.optim.swa_utils.update_bn([model.eval().transform(images)[0].tensors], model.backbone)
    return model


def mask_rcnn(given: argparse.Namespace) -> Row:
    given.model, given.epochs = "maskrcnn_resnet50_fpn", given.epochs or 1
    images = list(map(to_tensor, photos(given)))
    dense = untrained_mask_rcnn(images[:4], given.side).to(given.device)
    batches = [images[start : start + 2] for start in range(0, len(images), 2)]
    small, row = quality.compressed(dense, batches, given, "26x")
    paths = find_images(given.evaluation / "images")[: min(4, given.evaluated)]
    unseen = [to_tensor(read_image(path)).to(given.device) for path in paths]
    with torch.no_grad():
        masks = [list(result["masks"].shape) for result in small(unseen)]
    heads = cl.compare(dense, small, [unseen])
    return {"model": given.model, **row, "masks": masks, "class_scores": heads.to_dict()}


def measure(given: argparse.Namespace, case: str) -> Row:
    if case == "maskrcnn":
        return mask_rcnn(given)
    model = open_model(given.model, None).model.to(given.device)
    processor = transformers.AutoImageProcessor.from_pretrained(given.model)
    if case == "dense":
        row = {"float32_bytes": quality.float32_bytes(model)}
    else:
        inputs = (processor(each, do_resize=False, return_tensors="pt") for each in photos(given))
        model, row = quality.compressed(model, [each.pixel_values for each in inputs], given, case)
    return row | average_precision(model, processor, given.evaluation, given.evaluated)


if __name__ == "__main__":
    parser = quality.parser_for(
        __doc__,
        "facebook/detr-resnet-50",
        r"dense|maskrcnn|[\d.]+x",
        calibration="a folder of images, none of them to be evaluated",
        evaluation="a folder of labelled images",
    )
    parser.add_argument("--side", type=int, default=480, help="the shorter, in calibration")
    parser.set_defaults(samples=128, evaluated=128)
    quality.main(measure, parser.parse_args())
