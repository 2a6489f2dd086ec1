"""Train BinaryConnect's perceptron on MNIST, beside the same network in float.

The folder holds MNIST's four files as they are published, such as train-images-idx3-ubyte.gz.
"""

import gzip
from functools import partial
from pathlib import Path

import torch
from binary_experiment import VARIANTS, Data, arguments, run
from torch import Tensor, nn


def network(width: int) -> nn.Module:
    model = nn.Sequential(nn.Dropout(0.2))
    for inputs in 784, width, width:
        model.extend([nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()])
    return model.extend([nn.Linear(width, 10, bias=False), nn.BatchNorm1d(10)])


def read(folder: Path, part: str) -> Data:
    def content(name: str, header: int) -> Tensor:
        path = folder / f"{'train' if part == 'train' else 't10k'}-{name}-ubyte.gz"
        data = bytearray(gzip.decompress(path.read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    return content("images-idx3", 16).view(-1, 784), content("labels-idx1", 8).long()


if __name__ == "__main__":
    args = arguments(__doc__, variants=list(VARIANTS), width=1024, epochs=50, batch=200, lr=3e-3)
    build, data = partial(network, args.width), partial(read, args.folder)
    run("mnist", build, data, args, weight_decay=0.1, settle_norms=True)
