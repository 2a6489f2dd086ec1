import pytest
import torch
from codebooks import DTYPES, FORMATS, TOLERANCE, assert_near, check_gradient, make_layer
from torch.autograd import forward_ad

from compresslib.ops.codebook import (
    codebook_decode,
    codebook_gradient,
    codebook_linear,
)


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
