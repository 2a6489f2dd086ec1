import contextlib

import pytest
import torch
from codebooks import DTYPES, FORMATS, KERNELS, assert_near, check_gradient, make_layer, unaligned
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from compresslib.ops import _codebook_reference as reference
from compresslib.ops import codebook as ops
from compresslib.ops.codebook import (
    codebook_decode,
    codebook_embedding,
    codebook_gradient,
    codebook_linear,
    pack_codes,
    unpack_codes,
)


@given(st.integers(0, 130), st.integers(0, 20), st.sampled_from([1, 2, 3, 5, 16, 17, 257, 32768]))
def test_unpacking_inverts_packing(rows, blocks, centroids):
    indices = torch.randint(centroids, (rows, blocks), dtype=torch.int32)
    unpacked = unpack_codes(pack_codes(indices, centroids), centroids, rows, blocks)
    torch.testing.assert_close(unpacked, indices)


@pytest.mark.parametrize(
    ("centroids", "bits"), [(2, 1), (4, 2), (8, 4), (16, 4), (256, 8), (257, 16)]
)
def test_small_codebooks_take_few_bits(centroids, bits):
    assert pack_codes(torch.randint(centroids, (128, 64)), centroids).nbytes == 128 * 64 * bits // 8


@pytest.mark.parametrize(("block", "centroids"), FORMATS)
def test_every_format(device, block, centroids):
    dtype = DTYPES[(block + centroids) % 3]
    layer = make_layer(device, 67, 38 * block - block // 2, block, centroids, dtype)
    assert_near(codebook_decode(*layer.weight, layer.columns), layer.dense())
    rows = torch.randint(67, (3, 4), device=device).T
    assert_near(codebook_embedding(rows, *layer.weight, layer.columns), layer.dense()[rows])
    for path, samples in ("table", 1), ("fused", 3), ("fastest", 19):
        input = layer.input(samples)
        assert_near(layer(input, path), layer.expected(input))


@pytest.mark.parametrize(("block", "centroids"), [(1, 3), (3, 100), (5, 300)])
def test_long_rows_of_an_embedding_and_damaged_codes(device, block, centroids):
    layer = make_layer(device, 5, 8301, block, centroids)
    layer.codes.random_(torch.iinfo(layer.codes.dtype).min, torch.iinfo(layer.codes.dtype).max)
    rows = torch.tensor([4, 0, 4], device=device)
    expected = reference.decode_reference(*layer.weight, layer.columns)[rows]
    assert torch.equal(codebook_embedding(rows, *layer.weight, layer.columns), expected)


@pytest.mark.parametrize("row", [-1, 70, 2**40])
def test_an_embedding_never_reads_a_row_that_it_lacks(device, row):
    layer = make_layer(device)
    with contextlib.suppress(IndexError):
        rows = torch.tensor([row], device=device)
        assert codebook_embedding(rows, *layer.weight, layer.columns).isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("block", "centroids"), [(4, 256), (2, 256), (8, 512), (2, 512)])
@pytest.mark.parametrize("samples", [1, 11, 29, 70])
def test_every_fused_kernel(device, dtype, block, centroids, samples):
    layer = make_layer(device, 40, 192, block, centroids, dtype)
    input = layer.input(samples)
    assert_near(layer(input, "fused"), layer.expected(input))


@pytest.mark.parametrize(
    ("block", "centroids"),
    [(1, 2), (1, 16), (1, 100), (2, 256), (3, 64), (4, 256), (6, 8), (6, 200), (16, 256), (8, 4)],
)
def test_tiles_of_every_unit(device, block, centroids):
    dtype = DTYPES[1 + block % 2]
    layer = make_layer(device, 67, 200, block, centroids, dtype)
    input = layer.input(19)
    assert_near(layer(input, "tiled"), layer.expected(input))


@pytest.mark.parametrize(
    ("rows", "columns", "samples"), [(330, 8, 131), (6, 2056, 70), (640, 704, 1), (33, 64, 64)]
)
def test_tiles_of_every_shape(device, rows, columns, samples):
    layer = make_layer(device, rows, columns, dtype=torch.float16)
    input = layer.input(samples)
    assert_near(layer(input, "tiled"), layer.expected(input))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["table", "fused"])
@pytest.mark.parametrize(("rows", "samples"), [(1000, 5), (1000, 101), (100, 777)])
def test_work_shared_between_threads(six_threads, device, path, rows, samples):
    layer = make_layer(device, rows, 1111, 6)
    input = layer.input(samples)
    assert_near(layer(input, path), layer.expected(input))


@pytest.mark.parametrize("path", ["table", "fused"])
@pytest.mark.parametrize(("rows", "columns"), [(9, 8512), (1100, 260), (1, 1)])
def test_long_rows_and_many_rows(device, path, rows, columns):
    layer = make_layer(device, rows, columns, dtype=torch.float16)
    input = layer.input(2)
    assert_near(layer(input, path), layer.expected(input))


@given(
    rows=st.integers(8, 200),
    columns=st.integers(8, 300),
    block=st.integers(1, 33),
    centroids=st.integers(1, 20) | st.integers(1, 600),
    samples=st.integers(1, 20),
    dtype=st.sampled_from(DTYPES),
)
def test_any_shape(device, rows, columns, block, centroids, samples, dtype):
    layer = make_layer(device, rows, columns, block, centroids, dtype)
    input = layer.input(samples)
    assert_near(layer(input), layer.expected(input))


@pytest.mark.parametrize("path", KERNELS)
def test_outliers_cost_no_accuracy(device, path):
    layer = make_layer(device, 64, 1024)
    input = layer.input(2)
    input[0, ::300] *= 1000
    assert_near(layer(input, path), layer.expected(input))
    # Where the weight ignores the outliers, the other columns are still right.
    layer.codebook[:, 0] = 0
    assert_near(layer(input, path), layer.expected(input))


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize(("block", "centroids"), [(1, 16), (1, 128), (4, 256)])
def test_a_huge_rare_centroid_costs_no_accuracy(device, path, block, centroids):
    layer = make_layer(device, 64, 512, block, centroids)
    layer.codebook[-1] *= 100
    layer.indices.clamp_(max=centroids - 2)
    layer.codes = pack_codes(layer.indices, centroids)
    input = layer.input(1)
    assert_near(layer(input, path), layer.expected(input))


@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nan_and_infinity_stay_in_their_rows(device, path, dtype):
    layer = make_layer(device, dtype=dtype)
    input = layer.input(4)
    input[1, 0], input[2, 99] = torch.nan, torch.inf
    output, expected = layer(input, path), layer.expected(input)
    assert output[1].isnan().all()
    assert torch.equal(output[2].double(), expected[2])
    assert_near(output[::3], expected[::3])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_leading_dimensions(device, shape):
    layer = make_layer(device)
    input = layer.input(*shape).requires_grad_()
    leaves = [input, *layer.trainable()]
    output, expected = layer(input), layer.expected(input)
    assert_near(output, expected)
    gradients = torch.autograd.grad(output.sum(), leaves)
    for pair in zip(gradients, torch.autograd.grad(expected.sum(), leaves), strict=True):
        torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(0, 8), (8, 0)])
def test_empty_weight(device, rows, columns):
    layer = make_layer(device, rows, columns)
    layer.trainable()
    output = layer(layer.input(3))
    torch.testing.assert_close(output, layer.bias.expand(3, rows))
    output.sum().backward()
    assert not layer.codebook.grad.any()
    assert not layer.scales.grad.any()


@pytest.mark.parametrize("path", KERNELS)
def test_strided_and_unaligned_tensors(device, path):
    layer = make_layer(device, dtype=torch.float16)
    input = layer.input(2)
    expected = layer.expected(input)
    for view in input.repeat_interleave(2, 1)[:, ::2], input.T.contiguous().T, unaligned(input):
        assert_near(layer(view, path), expected)
    tensors = *layer.weight, layer.bias
    assert_near(codebook_linear(input, *map(unaligned, tensors), path=path), expected)
    strided = (tensor.repeat_interleave(2, -1)[..., ::2] for tensor in tensors)
    assert_near(codebook_linear(input, *strided, path=path), expected)


@pytest.mark.parametrize("centroids", [1, 3, 5, 100, 300])
def test_damaged_codes_read_some_centroid(device, centroids):
    layer = make_layer(device, centroids=centroids)
    layer.codes.view(torch.uint8).random_(256)
    layer.indices = unpack_codes(layer.codes, centroids, *layer.indices.shape)
    input = layer.input(1)
    for path in KERNELS:
        assert_near(layer(input, path), layer.expected(input))
    check_gradient(layer, layer.input(70))


def test_meta_device():
    layer = make_layer("meta", centroids=8)
    assert layer(layer.input(2, 3)).shape == (2, 3, 70)
    assert codebook_decode(*layer.weight, 100).shape == (70, 100)
    assert unpack_codes(layer.codes, 8, 70, 25).shape == (70, 25)


def test_errors_name_what_is_wrong(device):
    layer = make_layer(device)
    input = layer.input(2)
    with pytest.raises(ValueError, match=r"\(2, 20, 64\).*\(2, 25, 64\)"):
        layer(input[:, :80])
    with pytest.raises(TypeError, match=r"float16.*float32"):
        layer(input.half())
    with pytest.raises(ValueError, match="input is on meta"):
        layer(input.to("meta"))
    with pytest.raises(ValueError, match="bias is on meta"):
        codebook_linear(input, *layer.weight, layer.bias.to("meta"))
    with pytest.raises(ValueError, match=r"\(70,\).*\(69,\)"):
        codebook_linear(input, *layer.weight, layer.bias[1:])
    with pytest.raises(ValueError, match="to 16, outside 16 centroids"):
        pack_codes(torch.tensor([[0, 16]]), 16)
    with pytest.raises(ValueError, match="32769"):
        pack_codes(layer.indices, 32769)
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        torch.ops.compresslib.codebook_decode(*layer.weight, 200, 1)


def test_self_check(device):
    ops.self_check(torch.device(device))


@pytest.mark.slow
def test_opcheck(device):
    layer = make_layer(device)
    torch.library.opcheck(reference.decode_op, (*layer.weight, 100, 1))
    torch.library.opcheck(reference.gradient_op, (layer.input(70), *layer.weight))
    torch.library.opcheck(reference.linear_op, (layer.input(2, 3), *layer.weight, layer.bias, 0))


@pytest.mark.slow
def test_compiles_without_a_break(device):
    layer = make_layer(device, centroids=16)
    leaves = layer.trainable()

    def both(input):
        return layer(input) + F.linear(input, codebook_decode(*layer.weight, 100))

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for samples in 2, 5:
        input = layer.input(samples)
        torch.testing.assert_close(compiled(input), both(input))
        torch.testing.assert_close(
            *(torch.autograd.grad(run(input).sum(), leaves) for run in (compiled, both))
        )


@pytest.mark.gpu
@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("block", [4, 9])
def test_a_chain_on_a_side_stream_and_in_a_graph(path, block):
    """Each kernel may start before the last has ended, and must still see all that it wrote."""
    layer = make_layer("cuda", 4096, 4096, block, dtype=torch.float16)
    layer.scales /= 64
    input = layer.input(4)

    def chain(between=lambda: None):
        output = input
        for shift in range(6):
            codebook = layer.codebook.roll(shift, 0)
            output = codebook_linear(output, layer.codes, codebook, layer.scales, path=path)
            between()
            output = layer(output, path)
            between()
        return output

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(chain(), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = chain()
    input.normal_()
    graph.replay()
    assert torch.equal(output, chain(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("block", "centroids"), [(4, 256), (1, 16), (9, 512), (16, 64)])
def test_full_size_layers(dtype, block, centroids):
    for rows, columns in (8192, 4096), (11008, 1000), (500, 14336):
        layer = make_layer("cuda", rows, columns, block, centroids, dtype)
        layer.scales /= 8
        for samples in 1, 16, 50, 300:
            input = layer.input(samples)
            for path in KERNELS:
                assert_near(layer(input, path), layer.expected(input))
        check_gradient(layer, layer.input(rows))


@pytest.mark.slow
def test_over_two_billion_inputs(device):
    layer = make_layer(device, 8, 1024, 8, 16, torch.bfloat16)
    # On the CPU, pages that are only read take no memory.
    input = torch.empty(2**21 + 40, 1024, dtype=torch.bfloat16, device=device)
    input[-40:] = layer.input(40)
    assert_near(layer(input, "fused")[-40:], layer.expected(input[-40:]))


@pytest.mark.gpu
@pytest.mark.slow
def test_over_two_billion_weights():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    repeats, columns = 1025, 2**15
    layer = make_layer("cuda", 64, columns, 1, dtype=torch.bfloat16)
    weight = layer.codes.repeat(repeats, 1, 1), layer.codebook, layer.scales.repeat(repeats)
    input = layer.input(1)
    for path in KERNELS:
        output = codebook_linear(input, *weight, path=path)
        assert_near(output[:, -64:], input.double() @ layer.dense().T)
    gradient = torch.zeros(64 * repeats, columns, device="cuda", dtype=torch.bfloat16)
    gradient[-64:] = layer.input(64)
    expected = codebook_gradient(gradient[-64:], *layer.weight)
    of_codebook, of_scales = codebook_gradient(gradient, *weight)
    torch.testing.assert_close((of_codebook, of_scales[-64:]), expected)
