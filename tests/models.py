"""Small models and data that several tests share."""

from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch
from torch import nn

import compresslib as cl

needs_greenlet = pytest.mark.skipif(not find_spec("greenlet"), reason="calibration needs greenlet")


def convnet(classes=10):
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 48, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(48),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(192, classes),
    )


def images(batches=6, size=32):
    return [torch.randn(size, 3, 10, 10) + torch.randn(size, 3, 1, 1) for _ in range(batches)]


def trained_convnet():
    model = convnet()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in images(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), batch.mean((2, 3)).argmax(1)).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def mlp(*widths):
    pairs = pairwise(widths)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())))[:-1]


def correlated(width, batches=8, size=128):
    """Inputs with a steep spectrum and a mean, as real activations have."""
    mixing = torch.randn(width, width) * (0.85 ** torch.arange(width))[:, None]
    return [torch.randn(size, width) @ mixing + 1 for _ in range(batches)]


@torch.no_grad()
def error(dense, small, inputs):
    expected = dense(inputs).float()
    return float((small(inputs) - expected).norm() / (expected - expected.mean(0)).norm())


def layers(model):
    return {layer.name: layer for layer in cl.report(model).layers}


def snapshot(model):
    """Everything that must not change, in a form that == compares bit for bit."""
    tensors = {
        name: (t.dtype, t.stride(), t.flatten().view(torch.uint8).tolist())
        for name, t in model.state_dict().items()
    }
    modules = [
        (type(m), m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]
    return tensors, modules, [(p.requires_grad, p.grad is None) for p in model.parameters()]
