"""The committed files, which every release must open, each with the skeleton that it fits."""

from pathlib import Path

from models import convnet
from torch import nn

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
SKELETONS = {FOLDER / f"version-3/{name}.safetensors": build for name, build in VERSION_3.items()}
SKELETONS |= {FOLDER / f"version-{version}.safetensors": convnet for version in (1, 2)}
