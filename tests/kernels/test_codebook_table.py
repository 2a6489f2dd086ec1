"""Each kind of table that a CPU tier chooses from, at the edges of its chunks and its precision."""

import pytest
import torch

from compresslib.ops.codebook import codebook_linear, pack_codes, unpack_codes

CENTROIDS = [2, 3, 8, 16, 17, 32, 50, 128, 200, 256, 300, 512]


@pytest.fixture(autouse=True)
def cpu_kernels(request):
    if request.config.getoption("--emulator"):
        pytest.skip("these tables are the CPU's")


def random_weight(rows, columns, block, centroids):
    return torch.randint(centroids, (rows, -(-columns // block))), torch.randn(centroids, block)


def check(input, indices, codebook, codes=None, tolerance=3e-4):
    codes = pack_codes(indices, len(codebook)) if codes is None else codes
    scales = (torch.rand(len(indices)) + 0.5).to(input.dtype)
    dense = codebook.double()[indices].flatten(1)[:, : input.shape[1]] * scales.double()[:, None]
    expected = input.double() @ dense.T
    output = codebook_linear(input, codes, codebook, scales, path="table")
    error = (output.double() - expected).abs().amax(1)
    assert (error <= tolerance * expected.abs().amax(1)).all(), error


@pytest.mark.parametrize("centroids", CENTROIDS)
@pytest.mark.parametrize(("rows", "block", "columns"), [(130, 1, 291), (64, 5, 203)])
@pytest.mark.parametrize("largest", [1, 100])
def test_every_table(centroids, rows, block, columns, largest):
    indices, codebook = random_weight(rows, columns, block, centroids)
    codebook[-1] *= largest
    check(torch.randn(2, columns), indices.clamp_(max=max(1, centroids - 2)), codebook)


@pytest.mark.parametrize("centroids", CENTROIDS)
def test_every_possible_unit(centroids):
    indices, codebook = random_weight(200, 40, 1, centroids)
    codes = pack_codes(indices, centroids)
    codes.view(torch.uint8).random_(256)
    check(torch.randn(1, 40), unpack_codes(codes, centroids, 200, 40), codebook, codes)


@pytest.mark.parametrize("centroids", [16, 64, 256, 512])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.float16, 2e-3)])
def test_outliers_that_meet_only_zeros(centroids, dtype, tolerance):
    indices, codebook = random_weight(64, 1024, 1, centroids)
    codebook.uniform_(-1, 1)
    input = torch.randn(1, 1024)
    codebook[0], indices[:, ::300], input[0, ::300] = 0, 0, 1000
    check(input.to(dtype), indices, codebook.to(dtype), tolerance=tolerance)


@pytest.mark.parametrize("centroids", [16, 256, 512])
@pytest.mark.parametrize("size", [-1e30, 1.0, 1e-25, 0.0])
def test_every_product_at_its_peak(centroids, size):
    indices, codebook = random_weight(64, 256, 1, centroids)
    check(torch.full((1, 256), size), indices, codebook.fill_(1))


@pytest.mark.parametrize("centroids", [16, 256, 512])
def test_sums_that_nearly_cancel(centroids):
    indices, codebook = random_weight(64, 256, 1, centroids)
    input = torch.randn(2, 256)
    input[1] -= input[1].mean()
    check(input, indices, codebook / 20 + 1)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("centroids", [16, 256])
@pytest.mark.parametrize(("rows", "columns"), [(20_001, 29), (3000, 70), (130, 2001)])
def test_threads_divide_units_and_rows(threads, centroids, rows, columns):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(torch.randn(11, columns), *random_weight(rows, columns, 2, centroids))
    finally:
        torch.set_num_threads(before)
