"""Calibration for outputs that are not class logits, padded batches and detectors."""

import pytest
import torch
from models import correlated, layers, mlp, needs_greenlet, snapshot
from torch import nn
from torch.testing import assert_close

import compresslib as cl
from compresslib.pipeline.effects import Trial, effects
from compresslib.pipeline.layers import find_layers
from compresslib.quantize.pq import Quantized

pytestmark = needs_greenlet


class Branches(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.classes, self.boxes, self.unseen = (mlp(32, 128, 16) for _ in range(3))
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(self.classes(x), self.boxes(x).sigmoid(), self.unseen(x))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, boxes, rest: {
            "logits": logits,
            "boxes": boxes + 1e-9 * rest,
            "hidden_states": rest,
        },
        lambda logits, boxes, rest: [{"a": (logits,)}, boxes * 1e3 + 1e-6 * rest, rest.argmax(1)],
    ],
)
def test_every_output_counts_whatever_its_scale(wrap):
    found = layers(cl.compress(Branches(wrap), correlated(32), ratio=5))
    assert found["boxes.0"].error < 0.5 * found["unseen.0"].error
    assert found["classes.0"].error < 0.5 * found["unseen.0"].error


def test_a_layer_that_seems_not_to_matter_is_not_starved():
    model = Branches(lambda logits, boxes, rest: logits + boxes + 1e-9 * rest)
    found = layers(cl.compress(model, correlated(32), ratio=5))
    assert found["classes.0"].error < found["unseen.0"].error < 0.15


def test_distillation_matches_what_comes_beside_the_logits():
    def wrap(logits, boxes, rest):
        return {"logits": logits, "boxes": boxes, "hidden_states": rest}

    student, teacher, data = Branches(wrap), Branches(wrap), correlated(32)

    def distances():
        ours, theirs = student(data[0]), teacher(data[0])
        return {name: (ours[name] - theirs[name]).norm().item() for name in ours}

    before = distances()
    cl.distill(student, teacher, data, epochs=10, progress=False)
    assert distances()["boxes"] < 0.5 * before["boxes"]
    assert distances()["hidden_states"] == before["hidden_states"]


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("width", [0, 8])
def test_distillation_passes_over_what_only_one_model_has_beside_its_logits(width, logits):
    def with_features(width):
        return Branches(lambda x, y, _: {"logits": x} | ({"f": y[:, :width]} if width else {}))

    student, teacher = with_features(16), with_features(width)
    before = snapshot(student.boxes)
    cl.distill(student, teacher, correlated(32), logits=logits, hold_out=False, progress=False)
    assert snapshot(student.boxes) == before


class PerToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(32, 64, 64, 8)

    def forward(self, x, attention_mask):
        return self.layers(x)


@pytest.mark.parametrize(
    "form", [lambda real: real, torch.Tensor.float, lambda real: real.float().log()]
)
def test_what_lies_in_the_padding_changes_nothing(form):
    model, mask = PerToken(), torch.arange(8) < torch.randint(1, 9, (16, 1))
    data, results = [x.view(16, 8, 32) for x in correlated(32)], []
    for filler in 0, 100:
        padded = [
            {"x": x.where(mask[..., None], filler), "attention_mask": form(mask)} for x in data
        ]
        small = cl.compress(model, padded, ratio=5)
        cl.distill(small, model, padded, hold_out=False, progress=False)
        results.append((small.state_dict(), cl.compare(model, small, padded).kl))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("positions", [2, 32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_models_of_any_precision_are_allocated_as_float32_ones_are(dtype, positions):
    model = Branches(lambda logits, boxes, rest: logits * 1e3 + boxes + rest * 1e-2)
    data = [x.view(-1, positions, 32) for x in correlated(32, 16)]
    found = layers(cl.compress(model.to(dtype), [x.to(dtype) for x in data], ratio=5))
    assert found["classes.0"].error < 0.3 * found["unseen.0"].error


def test_a_few_long_sequences_are_enough_to_allocate():
    model = Branches(lambda logits, boxes, rest: logits + boxes * 1e-3 + rest * 1e-3)
    found = layers(cl.compress(model, [x.view(1, -1, 32) for x in correlated(32, 4, 512)], ratio=5))
    assert found["classes.0"].error < 0.3 * found["unseen.0"].error


@pytest.mark.parametrize("positions", [3, 40])
def test_both_ways_to_price_a_trial_give_its_effect(positions):
    (layer,) = find_layers(dense := nn.Linear(10, 7))
    quantized = Quantized(torch.randint(5, (7, 3)), torch.randn(5, 4), torch.rand(7))
    inputs, gradient = torch.randn(2, positions, 10), torch.randn(2, positions, 7)
    trial = Trial(quantized, torch.randn(7))
    change = inputs @ (quantized.decode(10) - layer.matrix()).T + trial.shift
    found = effects(layer, dense, inputs, gradient, [trial])
    assert_close(found[0], (change * gradient).sum((1, 2)), rtol=1e-4, atol=1e-4)


def detector(kind):
    detection = pytest.importorskip("torchvision.models.detection")
    from torchvision.models.detection import faster_rcnn, mask_rcnn
    from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8, bias=False), FrozenBatchNorm2d(32), nn.ReLU())
    backbone.out_channels = 32
    options = {"min_size": 64, "max_size": 96}
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    if kind == "one stage":
        return detection.RetinaNet(backbone, 3, anchor_generator=anchors, **options).eval()
    return detection.MaskRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        rpn_post_nms_top_n_test=40,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=faster_rcnn.TwoMLPHead(128, 64),
        box_predictor=faster_rcnn.FastRCNNPredictor(64, 3),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(32, [32], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(32, 32, 3),
        **options,
    ).eval()


@pytest.mark.parametrize("kind", ["one stage", "two stages"])
@pytest.mark.parametrize("targets", [False, True])
def test_a_detector_takes_lists_of_images_of_different_sizes(kind, targets, device, tmp_path):
    model = detector(kind).to(device)
    lists = [[torch.rand(3, 40 + 9 * i, 70 - 5 * j) for j in range(2)] for i in range(4)]
    data = [(tuple(images), ({}, {})) for images in lists] if targets else lists
    small = cl.compress(model, data, ratio=6)
    compressed = [layer for layer in layers(small).values() if layer.method.startswith("PQ")]
    assert len(compressed) > 5
    assert {layer.samples for layer in compressed} == {8}
    history = cl.distill(small, model, data, progress=False)
    assert history.losses[0] > 0
    assert cl.compare(model, small, data).relative_error < 0.2
    cl.save(small, tmp_path / "small.safetensors")
    loaded = cl.load(tmp_path / "small.safetensors", detector(kind).to(device))
    images = [image.to(device) for image in lists[0]]
    assert_close(loaded(images), small(images), rtol=0, atol=0)


@pytest.mark.parametrize(
    "form",
    [
        lambda images: images,
        torch.stack,
        lambda images: (images, [{}] * len(images)),
        lambda images: [(image, {}) for image in images],
    ],
    ids=["images", "a stack", "one batch", "a data set"],
)
def test_a_detector_takes_its_images_without_a_loader(form):
    model, data = detector("two stages"), form(list(torch.rand(3, 3, 40, 50)))
    small = cl.compress(model, data, method=cl.PQ(4, 16))
    assert cl.distill(small, model, data, progress=False).losses[0] > 0
    assert cl.compare(model, small, data).samples == 3
