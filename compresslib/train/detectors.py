"""Runs torchvision's detectors so that two of them can be compared, output for output.

Their own outputs are lists of boxes, which differ in number and order after the slightest change.
So both models are asked about the same boxes, the dense one's, and give their heads' raw outputs.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .batches import device_of, each_batch, evaluating, moved

_PROPOSALS, _DETECTIONS = 256, 16  # of each image


def is_detector(model: nn.Module) -> bool:
    transforms = sys.modules.get("torchvision.models.detection.transform")
    parts = model._modules
    return (
        transforms is not None
        and isinstance(parts.get("transform"), transforms.GeneralizedRCNNTransform)
        and "backbone" in parts
        and ("head" in parts or {"rpn", "roi_heads"} <= parts.keys())
    )


def _images_of(batch: Any) -> list[Tensor]:
    """From an image, a list or a stack of them, or a pair of any of these and targets."""
    match batch:
        case [list() | tuple() | Tensor(ndim=4) as images, *_]:
            batch = images
        case [Tensor(ndim=3) as image, target] if not isinstance(target, Tensor):
            batch = image
    images = [batch] if getattr(batch, "ndim", None) == 3 else list(batch)
    if not all(isinstance(image, Tensor) and image.dim() == 3 for image in images):
        raise TypeError(
            "a detector's batch must be a list of (C, H, W) images, or (images, targets)"
        )
    return images


def _features(model: Any, images: list[Tensor]) -> tuple[Any, dict[str, Tensor]]:
    with evaluating(model.transform):  # in training it would draw a size
        padded = model.transform(moved(images, device_of(model)))[0]
    features = model.backbone(padded.tensors)
    return padded, {"0": features} if isinstance(features, Tensor) else features


@torch.no_grad()
def with_boxes(dense: Any, batch: Any) -> dict[str, Any]:
    """A batch for `head_outputs`."""
    images = _images_of(batch)
    # The first tensor of a batch tells how many samples it has.
    prepared = {"sizes": torch.tensor([image.shape for image in images]), "images": images}
    if "head" in dense._modules:
        return prepared
    with evaluating(dense):
        padded, features = _features(dense, images)
        proposals = [boxes[:_PROPOSALS] for boxes in dense.rpn(padded, features)[0]]
        found = dense.roi_heads(features, proposals, padded.image_sizes)[0]
    pairs = zip(found, proposals, strict=True)
    detections = [torch.cat([best["boxes"], rest])[:_DETECTIONS] for best, rest in pairs]
    return prepared | {"proposals": proposals, "detections": detections}


def image_by_image(dense: nn.Module, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Apart, images need no padding and the least memory."""
    for batch in each_batch(batches):
        for image in _images_of(batch):
            yield with_boxes(dense, [image])


def _joined(levels: list[Tensor]) -> Tensor:
    """Maps of several sizes as one, so that each position counts alike."""
    return torch.cat([level.flatten(2) for level in levels], 2)[..., None]


def head_outputs(model: Any, batch: dict[str, Any]) -> list[Tensor]:
    """Class scores first."""
    padded, features = _features(model, batch["images"])
    if "head" in model._modules:
        outputs = model.head(list(features.values()))
        return [outputs.pop("cls_logits"), *outputs.values()]

    def pooled(part: str, boxes: str) -> Tensor:
        pool = getattr(model.roi_heads, f"{part}_roi_pool")
        chosen = moved(batch[boxes], device_of(model))
        return getattr(model.roi_heads, f"{part}_head")(pool(features, chosen, padded.image_sizes))

    outputs = list(model.roi_heads.box_predictor(pooled("box", "proposals")))
    outputs += map(_joined, model.rpn.head(list(features.values())))
    for part in "mask", "keypoint":
        if (predictor := getattr(model.roi_heads, f"{part}_predictor", None)) is not None:
            outputs.append(predictor(pooled(part, "detections")))
    return outputs


class TaughtForward:
    """A `forward` for a teacher and its student, which see each batch one after the other."""

    def __init__(self, teacher: nn.Module) -> None:
        self._teacher = teacher
        self._last: dict[str, Any] = {"images": []}

    def __call__(self, model: nn.Module, batch: Any) -> list[Tensor]:
        images, known = _images_of(batch), self._last["images"]
        if len(images) != len(known) or not all(map(torch.equal, images, known)):
            self._last = with_boxes(self._teacher, images)
        return head_outputs(model, self._last)
