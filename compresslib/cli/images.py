"""Finding, decoding and preprocessing images."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..storage.architectures import Facts
from ..storage.extras import require
from ..train.batches import main_outputs
from ..train.progress import say

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
}
_BATCH, _BATCH_PIXELS = 25, 25 * 384**2
_MOST_WORKERS = 8
_SMALLEST_CROP = 0.35  # of an image's area


@dataclass(frozen=True)
class Preprocessing:
    """In timm's terms. The defaults are the usual ones for ImageNet."""

    input_size: Sequence[int] = (3, 224, 224)
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    crop_pct: float = 0.875
    crop_mode: str = "center"
    bgr: bool = False  # which timm has no term for

    def facts(self) -> Facts:
        settings = {key: value for key, value in asdict(self).items() if key != "bgr" or value}
        return {"preprocessing": settings}

    @cached_property
    def _transform(self) -> Any:
        return require("timm.data").create_transform(
            input_size=tuple(self.input_size),
            interpolation=self.interpolation,
            mean=self.mean,
            std=self.std,
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
        )

    @property
    def batch(self) -> int:
        """Fewer of large images, such as a detector's."""
        return max(1, min(_BATCH, _BATCH_PIXELS // (self.input_size[1] * self.input_size[2])))

    def in_channels(self, image: Any) -> Any:
        image = image.convert("L" if self.input_size[0] == 1 else "RGB")
        return require("PIL.Image").merge(image.mode, image.split()[::-1]) if self.bgr else image

    def __call__(self, image: Any) -> Tensor:
        tensor: Tensor = self._transform(self.in_channels(image))
        return tensor

    def check_fits(self, model: nn.Module) -> int:
        """Run the model on one blank image, and return its number of classes, or 0."""
        try:
            with torch.no_grad():
                outputs = main_outputs(
                    model(torch.zeros(1, *self.input_size).to(next(model.parameters())))
                )
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ValueError(
                f"the model fails on images of {tuple(self.input_size)}: {error}"
            ) from None
        return outputs[0].shape[-1] if outputs and outputs[0].dim() <= 2 else 0


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_images(folder: Path) -> list[Path]:
    """The images in and below `folder`, in an order that does not depend on the file system."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")

    def fail(error: OSError) -> None:
        raise error

    found: list[Path] = []
    others: list[Path] = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        folders[:] = [
            n for n in folders if not is_clutter(n) and Path(parent, n).resolve() not in above
        ]
        for path in (Path(parent, name) for name in files if not is_clutter(name)):
            (found if path.suffix.lower() in SUFFIXES else others).append(path)
    if others:
        say(f"Left out {len(others)} files without an image suffix, such as {min(others)}")
    if not found:
        raise FileNotFoundError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))})")
    return sorted(found)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pillow = require("PIL.Image")
    try:
        with pillow.open(path) as file:
            if file.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no set range; save it with 8 or 16 bits")
            yield file
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


def check_image(path: Path) -> None:
    """Reads the header alone."""
    with _opened(path):
        pass


def read_image(path: Path) -> Any:
    """An upright RGB image, whatever its format. Transparent parts are white, as in a viewer."""
    pillow = require("PIL.Image")
    with _opened(path) as file:
        image = require("PIL.ImageOps").exif_transpose(file)
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def image_batches(
    paths: Sequence[Path], preprocessing: Preprocessing, model: nn.Module
) -> Iterator[Tensor]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for some in batched(paths, preprocessing.batch):
            images = pool.map(lambda path: preprocessing(read_image(path)), some)
            yield torch.stack(list(images)).to(next(model.parameters()).dtype)


class _Views(Dataset[Tensor]):
    """A new crop of an image each time. The teacher sees it too, so no label has to survive it."""

    def __init__(self, paths: Sequence[Path], images: Preprocessing, dtype: torch.dtype) -> None:
        self._paths, self._images, self._dtype = paths, images, dtype
        self._transform = require("timm.data").create_transform(
            input_size=tuple(images.input_size),
            is_training=True,
            scale=(_SMALLEST_CROP, 1),
            color_jitter=None,
            interpolation=images.interpolation,
            mean=images.mean,
            std=images.std,
        )

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Tensor:
        image = self._images.in_channels(read_image(self._paths[index]))
        return self._transform(image).to(self._dtype)


def training_loader(
    paths: Sequence[Path],
    preprocessing: Preprocessing,
    model: nn.Module,
    seed: int,
    batch: int | None = None,
) -> DataLoader[Tensor]:
    for path in paths:
        check_image(path)
    weight = next(model.parameters())
    # On the CPU, decoding is a small part of a step, and workers would take the model's cores.
    workers = 0 if weight.is_cpu else min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
    multiprocessing.set_forkserver_preload([__name__, "timm.data"])  # or each epoch imports them
    views = _Views(paths, preprocessing, weight.dtype)
    order = torch.Generator().manual_seed(seed)
    batch = batch or preprocessing.batch
    return DataLoader(views, batch, shuffle=True, num_workers=workers, generator=order)
