import gzip
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def samples(*shape):
    """A random pattern for each class, under noise."""
    generator, labels = np.random.default_rng(0), np.arange(40, dtype=np.uint8) % 10
    patterns = generator.integers(200, size=(10, *shape))
    return (patterns[labels] + generator.integers(20, size=(40, *shape))).astype(np.uint8), labels


def write_mnist(folder):
    pixels, labels = samples(4, 4)
    pixels = pixels.repeat(7, 1).repeat(7, 2)  # coarse, so that a jittered image keeps its class
    for part in "train", "t10k":
        for name, header, data in ("images-idx3", 16, pixels), ("labels-idx1", 8, labels):
            content = gzip.compress(bytes(header) + data.tobytes())
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(content)


def write_cifar(folder):
    pixels, labels = samples(3, 32, 32)
    for name in "data_batch_1.bin", "test_batch.bin":
        np.column_stack([labels, pixels.reshape(40, -1)]).tofile(folder / name)


def write_svhn(folder):
    pixels, labels = samples(3, 32, 32)
    content = {"X": pixels.transpose(2, 3, 1, 0), "y": np.where(labels, labels, 10)[:, None]}
    pytest.importorskip("scipy.io").savemat(folder / "train_32x32.mat", content)


def write_classes(folder):
    pytest.importorskip("torchvision")
    for index, (image, label) in enumerate(zip(*samples(3, 32, 32), strict=True)):
        (parent := folder / "train" / str(label)).mkdir(parents=True, exist_ok=True)
        picture = pytest.importorskip("PIL.Image").fromarray(image.transpose(1, 2, 0))
        picture.save(parent / f"{index:02}.png")


@pytest.mark.parametrize("write", [write_cifar, write_svhn, write_classes])
def test_every_form_of_folder_gives_the_same_images(write, tmp_path):
    write(tmp_path)
    pixels, labels = runpy.run_path(str(EXAMPLES / "binary_vgg.py"))["read"](tmp_path, "train")
    expected, classes = map(torch.from_numpy, samples(3, 32, 32))
    assert torch.equal(pixels[labels.argsort(stable=True)], expected[classes.argsort(stable=True)])
    assert labels.bincount().tolist() == [4] * 10


@pytest.mark.parametrize(
    ("script", "write", "width", "variants"),
    [("binary_mnist.py", write_mnist, 32, 3), ("binary_vgg.py", write_cifar, 4, 2)],
)
def test_the_reloaded_models_have_learned(
    script, write, width, variants, tmp_path, monkeypatch, capsys
):
    write(tmp_path)
    options = f"--width {width} --epochs 50 --batch 20 --lr 0.01 --float32 --output".split()
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path), *options, str(tmp_path)])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    errors = re.findall(r"test error \((\d+) of 40\)", capsys.readouterr().out)
    assert len(errors) == variants
    assert max(map(int, errors)) <= 8


def test_the_distilled_student_has_learned(tmp_path, monkeypatch, capsys):
    write_mnist(tmp_path)
    options = ["--widths", "64", "32", "--epochs", "300", "--float32"]
    monkeypatch.setattr(sys, "argv", ["distill_mnist.py", str(tmp_path), *options])
    runpy.run_path(str(EXAMPLES / "distill_mnist.py"), run_name="__main__")
    errors = dict(re.findall(r"(.+): (\d+) errors of 40", capsys.readouterr().out))
    assert len(errors) == 4
    assert max(int(errors[name]) for name in ("teacher", "student alone", "student distilled")) <= 8
