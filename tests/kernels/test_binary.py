import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from compresslib.ops import binary
from compresslib.ops.binary import (
    BinaryWeight,
    binary_conv2d,
    binary_linear,
    binary_sign,
    pack_signs,
    unpack_signs,
)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
both_inputs = pytest.mark.parametrize("binary_input", [False, True], ids=["float", "xnor"])
both_formats = pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])


def signs(values):
    return torch.where(values < 0, -1.0, 1.0).double()


def layer(device, *shape, dtype=torch.float32):
    """A packed weight and a bias, with the float64 weight that they stand for."""
    latent = torch.randn(shape, device=device)
    scale, bias = torch.randn(2, shape[0], device=device).to(dtype)
    dense = signs(latent) * scale.view(-1, *[1] * (len(shape) - 1))
    return pack_signs(latent, scale), bias, dense


def unscaled(latent):
    return pack_signs(latent, latent.new_ones(len(latent)))


def assert_rounded(output, expected):
    """No further from the exact result than the output's type and float32 sums explain."""
    tolerance = max(torch.finfo(output.dtype).eps, 3e-5) * expected.abs().max().item()
    assert_close(output.double(), expected, atol=tolerance, rtol=0)


def assert_equal(output, expected):
    assert_close(output, expected.to(output.dtype), atol=0, rtol=0, equal_nan=True)


def test_layout_is_panels_of_sixteen_rows(device):
    latent = torch.ones(18, 40, device=device)
    latent[17, 33] = latent[2, 31] = -1
    expected = torch.zeros(2, 2, 16, dtype=torch.int32, device=device)
    expected[1, 1, 1], expected[0, 0, 2] = 2, -(2**31)
    assert torch.equal(pack_signs(latent).bits, expected)


def test_convolution_columns_end_with_the_channel(device):
    latent = torch.ones(1, 3, 2, 2, device=device)
    latent[0, 2, 1, 0] = -1
    assert pack_signs(latent).bits[0, 0, 0] == 1 << (2 * 3 + 2)


def test_a_weight_takes_one_bit(device):
    assert pack_signs(torch.empty(1024, 1024, device=device)).bits.nbytes == 128 * 1024
    assert pack_signs(torch.empty(32, 48, 2, 3, device=device)).bits.nbytes == 32 * 48 * 6 // 8


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (19, 111), (33, 1064), (16, 64), (5, 7, 3, 2)], ids=str)
def test_unpacking_undoes_packing(device, dtype, shape):
    latent = torch.randn(shape, device=device).to(dtype)
    weight = pack_signs(latent)
    assert_close(weight.scale, latent.float().abs().flatten(1).mean(1).to(dtype))
    assert_equal(unpack_signs(weight).flatten(1), signs(latent).flatten(1) * weight.scale[:, None])
    assert unpack_signs(weight).shape == shape


@each_dtype
@pytest.mark.parametrize("rows", [1, 9])
def test_both_zeros_are_plus_one_everywhere(device, dtype, rows):
    smallest = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    values = [0.0, -0.0, smallest, -smallest, math.inf, -math.inf, 2, -2]
    values = torch.tensor(values, dtype=dtype, device=device).repeat(rows, 1)
    expected = values.new_tensor([1, 1, 1, -1, 1, -1, 1, -1]).repeat(rows, 1)
    weight = unscaled(values)
    assert_equal(binary_sign(values), expected)
    assert_equal(unpack_signs(weight), expected)
    assert (binary_linear(values, unscaled(expected), binary_input=True) == 8).all()
    assert (binary_linear(expected, weight) == 8).all()
    images, filters = values.view(rows, 2, 2, 2), unscaled(expected.view(rows, 2, 2, 2))
    assert (binary_conv2d(images, filters, binary_input=True) == 8).all()


@pytest.mark.parametrize("given_scale", [False, True])
def test_nan_weight_shows_in_its_own_output(device, given_scale):
    latent = torch.randn(5, 40, device=device)
    latent[3, 37] = math.nan
    weight = unscaled(latent) if given_scale else pack_signs(latent)
    output = binary_linear(torch.randn(2, 40, device=device), weight, binary_input=True)
    assert output.isnan().tolist() == [[False, False, False, True, False]] * 2


# Each kernel and tile, with whole and with ragged edges.
LINEAR_SHAPES = [
    (1, 1, 1),
    (1, 136, 70),
    (4, 8264, 19),
    (3, 111, 19),
    (13, 2312, 65),
    (19, 989, 111),
    (70, 256, 264),
    (260, 1608, 72),
    (300, 33, 131),
]


@pytest.mark.parametrize("shape", LINEAR_SHAPES, ids=str)
def test_xnor_linear_is_exact(device, shape):
    rows, columns, outputs = shape
    input, latent = torch.randn(rows + outputs, columns, device=device).split([rows, outputs])
    output = binary_linear(input, unscaled(latent), binary_input=True)
    assert_equal(output, signs(input) @ signs(latent).T)


def check_linear(device, dtype, binary_input, rows, columns, outputs):
    weight, bias, dense = layer(device, outputs, columns, dtype=dtype)
    input = torch.randn(rows, columns, device=device).to(dtype)
    output = binary_linear(input, weight, bias, binary_input=binary_input)
    assert output.dtype == dtype
    exact = signs(input) if binary_input else input.double()
    assert_rounded(output, F.linear(exact, dense, bias.double()))


@each_dtype
@both_inputs
@pytest.mark.parametrize(
    "shape", [(2, 136, 70), (5, 128, 70), (13, 2176, 24), (35, 111, 131)], ids=str
)
def test_linear_in_each_type(device, dtype, binary_input, shape):
    check_linear(device, dtype, binary_input, *shape)


@each_dtype
@pytest.mark.parametrize("shape", [(300, 40, 21), (5, 33, 4200), (1, 4200, 17)], ids=str)
def test_float_linear_with_one_long_side(device, dtype, shape):
    check_linear(device, dtype, False, *shape)


@pytest.mark.parametrize("rows", [1, 5])
def test_counts_do_not_overflow_when_every_sign_differs(device, rows):
    ones = torch.ones(rows, 70_000, device=device)
    assert (binary_linear(-ones, pack_signs(ones), binary_input=True) == -70_000).all()


@pytest.mark.parametrize("columns", [65_504, 65_536])
def test_tables_do_not_overflow_when_every_sign_differs(natively, columns):
    ones = torch.ones(40, columns)
    input = ones[:7] * torch.tensor([-1, -1, 1, -1, -1, 1, -1])[:, None]
    output = binary_linear(input, pack_signs(ones), binary_input=True)
    assert_equal(output, (input[:, :1] * columns).expand(7, 40))


@given(
    st.sampled_from(DTYPES),
    st.booleans(),
    st.integers(1, 40),
    st.one_of(st.integers(1, 300), st.sampled_from([8, 40, 128, 264, 384])),
    st.integers(1, 140),
)
def test_linear_of_any_size(device, dtype, binary_input, rows, columns, outputs):
    check_linear(device, dtype, binary_input, rows, columns, outputs)


@pytest.mark.gpu
@pytest.mark.slow
@each_dtype
@both_inputs
@pytest.mark.parametrize("rows", [1, 4, 7, 16, 33, 200, 1111, 4096])
@pytest.mark.parametrize("sizes", [(4096, 4096), (1001, 8191), (11008, 1000)], ids=str)
def test_large_linear(dtype, binary_input, rows, sizes):
    check_linear("cuda", dtype, binary_input, rows, *sizes)


@each_dtype
@pytest.mark.parametrize("outputs", [1, 2, 5, 8])
def test_float_linear_with_a_handful_of_outputs(natively, six_threads, dtype, outputs):
    for rows, columns in (1, 160), (7, 333), (203, 2049):
        check_linear("cpu", dtype, False, rows, columns, outputs)


@each_dtype
@pytest.mark.parametrize("shape", [(257, 300, 250), (1001, 130, 64), (5, 9000, 900)], ids=str)
def test_threads_share_out_the_rows_or_the_outputs(natively, six_threads, dtype, shape):
    check_linear("cpu", dtype, True, *shape)


def test_float32_keeps_its_precision_beside_outliers(device):
    input = torch.randn(3, 1024, device=device)
    input[:, ::100] *= 1000
    weight, _, dense = layer(device, 20, 1024)
    assert_rounded(binary_linear(input, weight), input.double() @ dense.T)
    single = torch.zeros(2, 1024, device=device)
    single[:, 5] = single.new_tensor([1 + 2**-23, torch.finfo(torch.float32).max])
    assert_equal(binary_linear(single, unscaled(dense.float())), single.double() @ signs(dense).T)


@both_inputs
@pytest.mark.parametrize(("rows", "outputs"), [(2, 5), (9, 5), (9, 37)])
def test_bits_past_the_edges_are_ignored(device, binary_input, rows, outputs):
    weight, bias, _ = layer(device, outputs, 40)
    input = torch.randn(rows, 40, device=device)
    dirty = weight._replace(bits=weight.bits | ~pack_signs(-input.new_ones(outputs, 40)).bits)
    assert_equal(
        binary_linear(input, dirty, bias, binary_input=binary_input),
        binary_linear(input, weight, bias, binary_input=binary_input),
    )


@both_inputs
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [4, 21])
def test_nan_and_infinity_stay_in_their_rows(device, binary_input, dtype, rows):
    weight, bias, dense = layer(device, 20, 640)
    input = torch.randn(rows, 640, device=device).to(dtype)
    clean = binary_linear(input, weight, bias, binary_input=binary_input)
    input[1, -1], input[3, 7] = math.nan, math.inf * input[3, 7]
    output = binary_linear(input, weight, bias, binary_input=binary_input)
    clean[1] = math.nan
    if not binary_input:
        clean[3] = input[3, 7] * dense[:, 7]
    assert_equal(output, clean)


@both_inputs
@pytest.mark.parametrize("shape", [(0, 24), (24,), (2, 3, 24), (2, 0, 24)], ids=str)
def test_linear_takes_any_batch_shape(device, binary_input, shape):
    weight, bias, dense = layer(device, 5, 24)
    input = signs(torch.randn(shape, device=device))
    output = binary_linear(input.float(), weight, bias, binary_input=binary_input)
    assert_close(output, F.linear(input, dense, bias.double()).float())


def unaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


@both_inputs
@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("move", [unaligned, strided, lambda x: x.t().contiguous().t()])
def test_linear_ignores_the_memory_layout(device, binary_input, rows, move):
    weight, bias, _ = layer(device, 24, 128)
    input = torch.randn(rows, 128, device=device).half()
    bits = strided(weight.bits) if move is strided else unaligned(weight.bits)
    moved = BinaryWeight(bits, move(weight.scale), weight.shape)
    assert_equal(
        binary_linear(move(input), moved, move(bias), binary_input=binary_input),
        binary_linear(input, weight, bias, binary_input=binary_input),
    )
    assert_equal(unpack_signs(moved), unpack_signs(weight))


@both_formats
@pytest.mark.parametrize("channels", [1, 65])
def test_padding_is_neither_plus_nor_minus_one(device, memory, channels):
    ones = torch.ones(1, channels, 3, 3, device=device).to(memory_format=memory)
    taps = ones.new_tensor([[[[4, 6, 4], [6, 9, 6], [4, 6, 4]]]])
    for input_sign, weight_sign in [(1, 1), (1, -1), (-1, 1), (-1, -1)]:
        weight = pack_signs(weight_sign * ones)
        output = binary_conv2d(input_sign * ones, weight, padding=1, binary_input=True)
        assert_equal(output, input_sign * weight_sign * channels * taps)


def check_xnor_convolution(device, memory, shape, outputs, kernel, groups=1, **options):
    input = torch.randn(shape, device=device).to(memory_format=memory)
    latent = torch.randn(outputs, shape[1] // groups, *kernel, device=device)
    output = binary_conv2d(input, unscaled(latent), groups=groups, binary_input=True, **options)
    assert_equal(output, F.conv2d(signs(input), signs(latent), groups=groups, **options).round())
    assert output.is_contiguous(memory_format=memory)


@both_formats
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "options"),
    [
        ((2, 64, 12, 11), 136, (3, 3), {"padding": 1}),
        ((1, 530, 4, 5), 7, (3, 2), {"padding": "same"}),
        ((2, 3, 13, 13), 16, (7, 7), {"padding": 3, "stride": 2}),
        ((3, 72, 9, 10), 80, (1, 1), {}),
        ((1, 40, 1, 2), 24, (1, 1), {"padding": "valid"}),
        ((2, 8, 3, 3), 8, (1, 1), {"padding": 2, "stride": 3}),
        ((1, 96, 5, 5), 180, (3, 3), {"padding": 2, "dilation": 2, "groups": 3}),
        ((1, 64, 5, 5), 48, (1, 1), {"groups": 2}),
        ((2, 6, 5, 5), 6, (3, 3), {"padding": 1, "groups": 6}),
        ((2, 6, 9, 7), 12, (5, 4), {"padding": 3, "stride": 2, "dilation": 2, "groups": 3}),
        ((2, 33, 1, 1), 9, (3, 3), {"padding": 1}),
    ],
    ids=str,
)
def test_xnor_convolution_is_exact(device, memory, shape, outputs, kernel, options):
    check_xnor_convolution(device, memory, shape, outputs, kernel, **options)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=40)
@given(
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 20)),
    pairs(1, 9),
    pairs(1, 4),
    st.fixed_dictionaries({"stride": pairs(1, 3), "padding": pairs(0, 4), "dilation": pairs(1, 3)}),
)
def test_xnor_convolution_of_any_geometry(device, memory, counts, size, kernel, options):
    groups, channels, outputs = counts
    for axis in (0, 1):
        reach = options["dilation"][axis] * (kernel[axis] - 1)
        assume(size[axis] + 2 * options["padding"][axis] > reach)
    shape = (2, groups * channels, *size)
    check_xnor_convolution(device, memory, shape, groups * outputs, kernel, groups, **options)


@settings(max_examples=40)
@given(
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    st.tuples(st.integers(1, 2), st.integers(2, 140), st.sampled_from([17, 32, 45, 64, 130, 192])),
    pairs(3, 21),
    pairs(1, 3),
    st.fixed_dictionaries({"stride": pairs(1, 2), "padding": pairs(1, 2), "dilation": pairs(1, 2)}),
)
def test_wide_xnor_convolution_of_any_geometry(natively, memory, counts, size, kernel, options):
    groups, channels, outputs = counts
    shape = (3, groups * channels, *size)
    check_xnor_convolution("cpu", memory, shape, groups * outputs, kernel, groups, **options)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "options"),
    [
        ((2, 32, 32, 32), 32, (3, 3), {"padding": 1}),
        ((1, 3, 70, 131), 21, (2, 5), {"padding": (3, 4), "dilation": (3, 2)}),
        ((3, 37, 250, 2), 5, (3, 3), {"padding": (0, 1)}),
        ((2, 70, 31, 33), 35, (1, 1), {}),
    ],
    ids=str,
)
def test_xnor_convolution_of_large_planes(natively, shape, outputs, kernel, options):
    check_xnor_convolution("cpu", torch.contiguous_format, shape, outputs, kernel, **options)


@each_dtype
def test_large_planes_with_scale_bias_and_nan(natively, dtype):
    weight, bias, dense = layer("cpu", 19, 10, 3, 3, dtype=dtype)
    input = torch.randn(2, 10, 33, 31).to(dtype)
    output = binary_conv2d(input, weight, bias, padding=1, binary_input=True)
    assert_rounded(output, F.conv2d(signs(input), dense, bias.double(), padding=1))
    input[1, 9, 32, 30] = output[1, :, 31:, 29:] = math.nan
    assert_equal(binary_conv2d(input, weight, bias, padding=1, binary_input=True), output)


@both_formats
@pytest.mark.parametrize(("images", "channels"), [(1, 70), (6, 32), (17, 20)])
def test_threads_share_out_images_or_pixels(natively, six_threads, memory, images, channels):
    check_xnor_convolution("cpu", memory, (images, channels, 40, 37), 48, (3, 3), padding=1)


@pytest.mark.gpu
@pytest.mark.slow
@both_formats
@pytest.mark.parametrize(("channels", "side"), [(64, 56), (100, 27), (512, 7)])
def test_large_xnor_convolution(memory, channels, side):
    check_xnor_convolution("cuda", memory, (33, channels, side, side), 256, (3, 3), padding=1)


@each_dtype
@both_inputs
@both_formats
def test_convolution_in_each_type(device, dtype, binary_input, memory):
    weight, bias, dense = layer(device, 32, 8, 3, 3, dtype=dtype)
    input = torch.randn(2, 16, 5, 6, device=device).to(dtype, memory_format=memory)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output = binary_conv2d(input, weight, bias, 1, 1, 1, 2, binary_input=binary_input)
    assert output.dtype == dtype
    assert output.is_contiguous(memory_format=memory)
    exact = signs(input) if binary_input else input.double()
    assert_rounded(output, F.conv2d(exact, dense, bias.double(), 1, 1, 1, 2))


@both_formats
@pytest.mark.parametrize(("channels", "outputs"), [(40, 16), (8, 64), (1, 2)])
def test_nan_pixel_reaches_only_the_outputs_that_read_it(device, memory, channels, outputs):
    weight, bias, _ = layer(device, 2 * outputs, channels, 3, 3)
    input = torch.randn(2, 2 * channels, 6, 6, device=device).to(memory_format=memory)
    expected = binary_conv2d(input, weight, bias, padding=1, groups=2, binary_input=True)
    input[1, -1, 0, 3] = expected[1, outputs:, :2, 2:5] = math.nan
    output = binary_conv2d(input, weight, bias, padding=1, groups=2, binary_input=True)
    assert_equal(output, expected)


@both_inputs
@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (8, 4, 4), (1, 8, 4, 4)], ids=str)
@pytest.mark.parametrize("move", [unaligned, strided, lambda x: x.mT.contiguous().mT])
def test_convolution_takes_any_batch_and_layout(device, binary_input, shape, move):
    weight, bias, dense = layer(device, 5, 8, 3, 3, dtype=torch.float16)
    input = signs(torch.randn(shape, device=device))
    output = binary_conv2d(move(input.float()), weight, bias, binary_input=binary_input)
    assert_close(output, F.conv2d(input, dense, bias.double()).float())


@pytest.mark.parametrize("groups", [1, 2])
def test_reference_agrees_with_the_kernels(device, groups):
    weight, bias, _ = layer(device, 6, 35, 3, 2)
    input = torch.randn(2, 35 * groups, 5, 4, device=device)
    input[1, 0, 4, 3] = math.nan
    for images in (input, input.to(memory_format=torch.channels_last)):
        found, expected = (
            binary_conv2d(x, weight, bias, 2, 1, 1, groups, binary_input=True)
            for x in (images, images.double())
        )
        assert_close(found, expected.float(), equal_nan=True)
    assert torch.equal(pack_signs(input).bits, pack_signs(input.double()).bits)


def test_self_check(device):
    binary.self_check(torch.device(device))
