from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn import functional as F

from compresslib.ops import codebook as ops
from compresslib.ops.codebook import (
    codebook_decode,
    codebook_gradient,
    codebook_linear,
    pack_codes,
    unpack_codes,
)

TOLERANCE = {torch.float32: 3e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
DTYPES = list(TOLERANCE)
KERNELS = ["table", "fused", "library"]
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
    for path, samples in ("table", 1), ("fused", 3), ("fastest", 19):
        input = layer.input(samples)
        assert_near(layer(input, path), layer.expected(input))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("block", "centroids"), [(4, 256), (2, 256), (8, 512), (2, 512)])
@pytest.mark.parametrize("samples", [1, 11, 29, 70])
def test_every_fused_kernel(device, dtype, block, centroids, samples):
    layer = make_layer(device, 40, 192, block, centroids, dtype)
    input = layer.input(samples)
    assert_near(layer(input, "fused"), layer.expected(input))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["table", "fused"])
@pytest.mark.parametrize(("rows", "samples"), [(1000, 5), (1000, 101), (100, 777)])
def test_work_shared_between_threads(device, path, rows, samples):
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


@pytest.mark.parametrize("taps", [4, 9])
def test_channels_last_decoding(device, taps):
    layer = make_layer(device, columns=21 * taps, block=6)
    leaves = layer.trainable()[:2]
    actual = codebook_decode(*layer.weight, layer.columns, taps=taps)
    expected = layer.dense().view(70, 21, taps).transpose(1, 2).flatten(1)
    assert_near(actual, expected)
    gradient = layer.input(70)
    gradients = torch.autograd.grad(actual, leaves, gradient)
    for pair in zip(gradients, torch.autograd.grad(expected, leaves, gradient), strict=True):
        torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4)


def check_gradient(layer, gradient):
    actual = codebook_gradient(gradient, *layer.weight)
    layer.codebook, layer.scales = layer.codebook.double(), layer.scales.double()
    leaves = layer.trainable()[:2]
    expected = torch.autograd.grad(layer.dense(), leaves, gradient.double())
    for ours, exact in zip(actual, expected, strict=True):
        assert_near(ours.flatten(), exact.flatten(), 1e-5 if ours.dtype == torch.float32 else None)


@pytest.mark.parametrize(("block", "centroids"), FORMATS)
def test_gradient_of_every_format(device, block, centroids):
    layer = make_layer(device, 67, 38 * block - block // 2, block, centroids, DTYPES[block % 3])
    check_gradient(layer, layer.input(67))


@pytest.mark.parametrize("size", [1e-25, 1.0, -1e25])
def test_gradient_of_any_size_and_one_sign(device, size):
    layer = make_layer(device, 33, 4200, 1, 2)
    check_gradient(layer, layer.input(33).abs() * size)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_gradient_does_not_hide_overflow(device, bad):
    layer = make_layer(device)
    gradient = layer.input(70)
    gradient[3, 5] = bad
    of_codebook, of_scales = codebook_gradient(gradient, *layer.weight)
    assert not of_codebook[layer.indices[3, 1], 1].isfinite()
    assert (~of_scales.isfinite()).nonzero().tolist() == [[3]]


@pytest.mark.slow
def test_gradient_of_a_million_codes_repeats(device):
    layer = make_layer(device, 1024, 1024, 1, 16)
    gradient = layer.input(1024)
    first, second = (codebook_gradient(gradient, *layer.weight) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    check_gradient(layer, gradient)


@pytest.mark.parametrize("dtype", DTYPES)
def test_backward(device, dtype):
    layer = make_layer(device, columns=99, dtype=dtype)
    input = layer.input(2, 3).requires_grad_()
    leaves = [input, *layer.trainable()]
    gradient = torch.randn(70).to(input).expand(2, 3, 70)
    actual = torch.autograd.grad(layer(input), leaves, gradient)
    expected = torch.autograd.grad(layer.expected(input), leaves, gradient.double())
    for ours, exact in zip(actual, expected, strict=True):
        assert_near(ours.flatten(), exact.flatten().double())


def test_backward_holds_no_dense_weight(device):
    layer = make_layer(device)
    layer.trainable()
    output = layer(layer.input(5).requires_grad_())
    assert max(tensor.numel() for tensor in output.grad_fn.saved_tensors) < 70 * 100


def test_second_derivatives(device):
    layer = make_layer(device, 5, 7, 2, 4)
    input = layer.input(3).requires_grad_()
    leaves = [input, *layer.trainable()]

    def second(output):
        first = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    for ours, exact in zip(second(layer(input)), second(layer.expected(input)), strict=True):
        assert_near(ours.flatten(), exact.flatten().double())


@pytest.mark.slow
def test_transforms_and_forward_derivatives(device):
    layer = make_layer(device, 5, 7, 2, 4)
    input, tangent = layer.input(2)
    assert_near(torch.func.jacrev(layer)(input), layer.dense())
    with forward_ad.dual_level():
        output = forward_ad.unpack_dual(layer(forward_ad.make_dual(input, tangent)))
    assert_near(output.tangent, layer.dense() @ tangent.double())


def test_gradcheck_in_float64(device):
    layer = make_layer(device, 5, 7, 2, 4, torch.float64)
    leaves = [layer.input(3).requires_grad_(), *layer.trainable()]
    assert torch.autograd.gradcheck(lambda x, *rest: codebook_linear(x, layer.codes, *rest), leaves)


def test_autocast(device):
    layer = make_layer(device)
    input = layer.input(3)
    leaves = layer.trainable()
    with torch.autocast(device, torch.bfloat16):
        output = layer(input)
    assert output.dtype == torch.bfloat16
    assert_near(output, layer.expected(input))
    expected = torch.autograd.grad(layer.expected(input).sum(), leaves)
    for ours, exact in zip(torch.autograd.grad(output.sum(), leaves), expected, strict=True):
        assert_near(ours.flatten(), exact.flatten(), TOLERANCE[torch.bfloat16])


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
    torch.library.opcheck(ops._decode_op, (*layer.weight, 100, 1))
    torch.library.opcheck(ops._gradient_op, (layer.input(70), *layer.weight))
    torch.library.opcheck(ops._linear_op, (layer.input(2, 3), *layer.weight, layer.bias, 0))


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
