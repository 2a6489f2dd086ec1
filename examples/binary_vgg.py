"""Train BinaryConnect's VGG-style network on CIFAR-10 or SVHN, beside the same network in float.

The folder holds one of:
  CIFAR-10's binary version   data_batch_1.bin to data_batch_5.bin, and test_batch.bin
  SVHN's cropped digits       train_32x32.mat and test_32x32.mat (needs scipy)
  32 x 32 images by class     train/CLASS/* and test/CLASS/* (needs torchvision)

The defaults are reduced to suit a small CPU. The paper's network has --width 128.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from binary_experiment import Data, arguments, run
from torch import nn

CLASSES = 10


def network(width: int) -> nn.Module:
    model, channels = nn.Sequential(), 3
    for outputs in width, 2 * width, 4 * width:
        for pooling in [], [nn.MaxPool2d(2)]:
            convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
            model.extend([convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
            channels = outputs
    model.append(nn.Flatten())
    hidden = 8 * width
    for inputs in channels * 4 * 4, hidden:
        model.extend([nn.Linear(inputs, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU()])
    model.extend([nn.Linear(hidden, CLASSES, bias=False), nn.BatchNorm1d(CLASSES)])
    return model.to(memory_format=torch.channels_last)


def read(folder: Path, part: str) -> Data:
    if files := sorted(folder.glob("data_batch_*.bin" if part == "train" else "test_batch.bin")):
        records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, 3073)
        pixels, labels = records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]
    elif (file := folder / f"{part}_32x32.mat").is_file():
        from scipy.io import loadmat

        content = loadmat(file)
        pixels, labels = content["X"].transpose(3, 2, 0, 1), content["y"][:, 0] % 10  # 10 means 0
    elif (folder / part).is_dir():
        from torchvision.datasets import ImageFolder

        images = ImageFolder(folder / part)
        if len(images.classes) != CLASSES:
            raise SystemExit(f"{folder / part} has {len(images.classes)} classes, not {CLASSES}")
        pixels, labels = np.stack([x for x, _ in images]).transpose(0, 3, 1, 2), images.targets
    else:
        raise SystemExit(f"found no {part} images in {folder}; see --help")
    pixels = torch.from_numpy(pixels).contiguous(memory_format=torch.channels_last)
    return pixels, torch.as_tensor(labels).long()


if __name__ == "__main__":
    args = arguments(__doc__, variants=["binary", "float"], width=32, epochs=15, batch=50, lr=2e-3)
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    run("vgg", partial(network, args.width), partial(read, args.folder), args, loss=loss)
