"""The CPU's kernels for small and narrow layers. Neither rounds more than float32 does."""

import pytest
import torch
from codebooks import DTYPES, FORMATS, TOLERANCE, make_layer, unaligned

from compresslib.ops import unpack_codes

pytestmark = pytest.mark.usefixtures("natively")
each_path = pytest.mark.parametrize("path", ["tiled", "narrow"])


def check(layer, input, path):
    """Beside the size of the terms, since a few outputs may all be small by chance."""
    output = layer(input, path)
    size = input.double().norm(dim=-1, keepdim=True) * layer.dense().abs().max() + 1
    tolerance = 3e-6 if input.dtype == torch.float32 else TOLERANCE[input.dtype]
    assert ((output - layer.expected(input)).abs() <= tolerance * size).all()


@each_path
@pytest.mark.parametrize(("block", "centroids"), [*FORMATS, (1, 20), (1, 128), (1, 256), (2, 4)])
def test_every_format_and_number_of_vectors(path, block, centroids):
    for rows in 1, 2, 7, 13, 30, 41, 64, 83:
        layer = make_layer("cpu", rows, 171 + rows, block, centroids, DTYPES[rows % 3])
        check(layer, layer.input(3), path)


@pytest.mark.parametrize(("block", "centroids"), [*FORMATS, (1, 32), (1, 200), (1, 600), (2, 30)])
def test_dot_products_of_one_sample_with_damaged_codes(block, centroids):
    for rows, columns in (1, 1), (2, 4099), (7, 530), (10, 2048), (15, 37), (75, 1111):
        layer = make_layer("cpu", rows, columns, block, centroids, DTYPES[rows % 3])
        layer.codes.view(torch.uint8).random_()
        layer.indices = unpack_codes(layer.codes, centroids, *layer.indices.shape)
        check(layer, unaligned(layer.input(1)), "narrow")


@each_path
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [5, 16, 23, 48, 64])
def test_every_tile(path, dtype, rows):
    layer = make_layer("cpu", rows, 101, 1, 32, dtype)
    for samples in *range(1, 16), 97:
        check(layer, unaligned(layer.input(samples)), path)


@pytest.mark.parametrize(
    ("path", "rows", "samples"),
    [
        ("tiled", 1000, 2),
        ("tiled", 70, 500),
        ("narrow", 31, 1),
        ("narrow", 11, 203),
        ("narrow", 150, 3),
    ],
)
def test_work_shared_between_threads(six_threads, path, rows, samples):
    layer = make_layer("cpu", rows, 4001, 1, 64)
    check(layer, layer.input(samples), path)


@each_path
@pytest.mark.parametrize("centroids", [3, 5, 17, 33, 100, 200, 300])
def test_damaged_codes_read_the_centroid_that_unpacking_gives(path, centroids):
    layer = make_layer("cpu", 20, 90, 1, centroids)
    layer.codes.view(torch.uint8).random_()
    layer.indices = unpack_codes(layer.codes, centroids, 20, 90)
    check(layer, layer.input(2), path)


@each_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_stays_in_its_sample_and_in_the_rows_of_its_centroid(path, dtype):
    layer = make_layer("cpu", 9, 7, 1, 16, dtype)
    layer.codebook[0] = torch.nan
    input = layer.input(5)
    input[2, 0] = torch.nan
    assert torch.equal(layer(input, path).isnan(), layer.expected(input).isnan())
