"""Random codebook weights, and what their products should be."""

from dataclasses import dataclass

import torch
from torch.nn import functional as F

from compresslib.ops import codebook_gradient, codebook_linear, pack_codes

TOLERANCE = {torch.float32: 3e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
DTYPES = list(TOLERANCE)
KERNELS = ["table", "fused", "library", "tiled"]
# Each width of code, each way of cutting a unit into pieces, and tables too large to replicate.
FORMATS = [
    *[(1, 2), (1, 3), (1, 16), (1, 64), (2, 256), (2, 1024), (3, 8), (3, 100), (4, 256), (4, 4096)],
    *[(6, 512), (8, 256), (9, 256), (12, 64), (16, 256), (18, 300), (32, 128), (8, 32768)],
]


@dataclass
class Layer:
    indices: torch.Tensor
    codes: torch.Tensor
    codebook: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor
    columns: int

    @property
    def weight(self):
        return self.codes, self.codebook, self.scales

    def dense(self):
        blocks = self.codebook.double()[self.indices]
        return blocks.flatten(1)[:, : self.columns] * self.scales.double()[:, None]

    def input(self, *shape):
        return torch.randn(*shape, self.columns).to(self.codebook)

    def expected(self, input):
        return F.linear(input.double(), self.dense(), self.bias.double())

    def trainable(self):
        return [tensor.requires_grad_() for tensor in (self.codebook, self.scales, self.bias)]

    def __call__(self, input, path="fastest"):
        return codebook_linear(input, *self.weight, self.bias, path=path)


def make_layer(device, rows=70, columns=100, block=4, centroids=256, dtype=torch.float32):
    indices = torch.randint(centroids, (rows, -(-columns // block))).to(device)
    floats = torch.randn(centroids, block), torch.rand(rows) + 0.5, torch.randn(rows)
    floats = [tensor.to(device, dtype) for tensor in floats]
    return Layer(indices, pack_codes(indices, centroids), *floats, columns)


def assert_near(actual, expected, tolerance=None):
    """The worst error of each row is small beside that row's largest value."""
    assert actual.shape == expected.shape
    if expected.numel():
        tolerance = tolerance or TOLERANCE[actual.dtype]
        error = (actual.double() - expected).abs().amax(-1)
        assert (error <= tolerance * expected.abs().amax(-1)).all(), error.max()


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def check_gradient(layer, gradient):
    actual = codebook_gradient(gradient, *layer.weight)
    layer.codebook, layer.scales = layer.codebook.double(), layer.scales.double()
    leaves = layer.trainable()[:2]
    expected = torch.autograd.grad(layer.dense(), leaves, gradient.double())
    for ours, exact in zip(actual, expected, strict=True):
        assert_near(ours.flatten(), exact.flatten(), 1e-5 if ours.dtype == torch.float32 else None)
