"""Each kind of table that a CPU tier chooses from, at the edges of its chunks and its precision."""

import pytest
import torch
from codebooks import assert_near, make_layer

from compresslib.ops import pack_codes, unpack_codes
from compresslib.ops._backends import CPU_TIER

pytestmark = pytest.mark.usefixtures("natively")

CENTROIDS = [2, 3, 8, 16, 17, 32, 50, 128, 200, 256, 300, 512]


def check(layer, input, served=False):
    output = layer(input, "table")
    assert_near(output, layer.expected(input))
    # Tables give way silently to the fused path, which rounds differently.
    assert not (served and torch.equal(output, layer(input, "fused")))


@pytest.mark.parametrize("centroids", CENTROIDS)
@pytest.mark.parametrize(("rows", "block", "columns"), [(130, 1, 291), (64, 5, 203)])
@pytest.mark.parametrize("unused", [1, 100])
def test_every_table(centroids, rows, block, columns, unused):
    layer = make_layer("cpu", rows, columns, block, centroids)
    layer.codebook[-1] *= unused
    layer.codes = pack_codes(layer.indices.clamp_(max=max(1, centroids - 2)), centroids)
    check(layer, layer.input(2), served=centroids > 3)


@pytest.mark.parametrize("centroids", CENTROIDS)
def test_every_possible_unit(centroids):
    layer = make_layer("cpu", 200, 40, 1, centroids)
    layer.codes.view(torch.uint8).random_(256)
    layer.indices = unpack_codes(layer.codes, centroids, 200, 40)
    # Without fused multiply-adds, tables of floats round a block of 1 just as the fused path does.
    check(layer, layer.input(1), served=CPU_TIER != "baseline" or centroids <= 64)


@pytest.mark.parametrize("centroids", [16, 64, 256, 512])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_outliers_that_meet_only_zeros(centroids, dtype):
    layer = make_layer("cpu", 64, 1024, 1, centroids, dtype)
    input = layer.input(1)
    layer.codebook[0], layer.indices[:, ::300], input[0, ::300] = 0, 0, 1000
    layer.codes = pack_codes(layer.indices, centroids)
    check(layer, input)


@pytest.mark.parametrize("centroids", [16, 256, 512])
@pytest.mark.parametrize("size", [-1e30, 1.0, 1e-25, 0.0])
def test_every_product_at_its_peak(centroids, size):
    layer = make_layer("cpu", 64, 256, 1, centroids)
    layer.codebook.fill_(1)
    layer.bias.zero_()
    check(layer, torch.full((1, 256), size))


@pytest.mark.parametrize("centroids", [16, 256, 512])
def test_sums_that_nearly_cancel(centroids):
    layer = make_layer("cpu", 64, 256, 1, centroids)
    layer.codebook = layer.codebook / 20 + 1
    layer.bias.zero_()
    input = layer.input(2)
    input[1] -= input[1].mean()
    check(layer, input)


@pytest.mark.parametrize("centroids", [4, 16, 64, 256, 512])
@pytest.mark.parametrize("factor", [100, -10_000])
def test_one_row_with_a_far_larger_scale(centroids, factor):
    layer = make_layer("cpu", 130, 301, 2, centroids)
    layer.scales[69] *= factor
    input, row = layer.input(1), layer.dense()[69].float()
    # That row's own output, which would hide its error, is next to nothing.
    check(layer, input - row * (input @ row) / (row @ row), served=True)


@pytest.mark.parametrize("centroids", [4, 16, 64, 256])
@pytest.mark.parametrize("share_of_ones", [0.5, 1])
def test_equal_inputs_do_not_round_alike(centroids, share_of_ones):
    layer = make_layer("cpu", 64, 16_384, 1, centroids)
    layer.codebook -= layer.codebook.mean()
    check(layer, (torch.rand(1, 16_384) < share_of_ones).float(), served=True)


@pytest.mark.slow
@pytest.mark.parametrize(("threads", "samples"), [(2, 3), (5, 11), (2, 19)])
@pytest.mark.parametrize("centroids", [16, 256])
@pytest.mark.parametrize(("rows", "columns"), [(20_001, 29), (3000, 70), (130, 2001)])
def test_threads_divide_units_rows_and_samples(threads, samples, centroids, rows, columns):
    layer, before = make_layer("cpu", rows, columns, 2, centroids), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(layer, layer.input(samples))
    finally:
        torch.set_num_threads(before)
