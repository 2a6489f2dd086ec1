"""The committed files, which every release must open, each with the skeleton that it fits."""

from pathlib import Path

import torch
from models import convnet
from torch import nn

from compresslib.nn.gpt2 import Conv1D

FOLDER = Path(__file__).parent / "storage"
VERSION_3 = {
    "pq-linear": lambda: nn.Linear(42, 24),
    "pq-conv": lambda: nn.Conv2d(8, 12, 3, stride=2, padding=1, bias=False),
    "pq-nine-bits": lambda: nn.Linear(64, 48),
    "shared-linear": lambda: nn.Linear(64, 48),
    "shared-pruned-conv": lambda: nn.Conv2d(16, 24, 3, padding="same", padding_mode="reflect"),
    "shared-exact-linear": lambda: nn.Linear(32, 16),
    "binary-linear": lambda: nn.Linear(37, 10),
    "binary-conv": lambda: nn.Conv2d(6, 4, 3, groups=2),
    "binary-latent-conv": lambda: nn.Conv2d(3, 4, 2),
    "dense-half-and-norm": lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)),
}


def tied():
    model = nn.Sequential(nn.Embedding(40, 16, padding_idx=0), nn.Linear(16, 40, bias=False))
    model[1].weight = model[0].weight
    return model


VERSION_4 = {
    "conv1d": lambda: nn.Conv1d(8, 12, 3, padding=1),
    "conv3d": lambda: nn.Conv3d(4, 12, (1, 2, 2), groups=2),
    "transposed": lambda: nn.ConvTranspose2d(8, 12, (2, 3), 2, 1, 1, groups=2),
    "gpt2": lambda: Conv1D(12, 20),
    "tied-embedding": tied,
    "attention": lambda: nn.TransformerEncoderLayer(16, 2, 16, 0),
}
EACH_KIND = {
    f"version-{version}/{name}": build
    for version, builds in ((3, VERSION_3), (4, VERSION_4))
    for name, build in builds.items()
}
SKELETONS = {FOLDER / f"{name}.safetensors": build for name, build in EACH_KIND.items()}
SKELETONS |= {FOLDER / f"version-{version}.safetensors": convnet for version in (1, 2)}


def input_for(model):
    first = next(m for m in model.modules() if not list(m.children()))
    if hasattr(first, "num_embeddings"):
        return torch.randint(first.num_embeddings, (2, 5))
    if hasattr(first, "kernel_size"):
        return torch.randn(2, first.in_channels, *[10] * len(first.kernel_size))
    return torch.randn(2, first.in_features)
