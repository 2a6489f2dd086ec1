import itertools

import pytest
import torch
from codebooks import DTYPES, FORMATS, TOLERANCE, assert_near, make_layer, unaligned
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from compresslib.ops import codebook_conv2d, unpack_codes
from compresslib.ops._codebook_reference import conv2d_op

PATHS = ["table", "fused", "library", "winograd", "tiled"]
LAYOUTS = [torch.contiguous_format, torch.channels_last]
each_path = pytest.mark.parametrize("path", PATHS)
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=["planar", "last"])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def exact_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def skip_cudnn(device, path):
    if device == "cuda" and path in ("library", "winograd", "tiled"):
        pytest.skip("cuDNN may choose a Winograd kernel that has no guard")


class Conv:
    def __init__(self, device, channels=5, rows=21, kernel=(3, 3), weight=(), **options):
        self.channels, self.kernel, self.options = channels, kernel, {"padding": 1} | options
        self.shape = rows, channels // options.get("groups", 1), *kernel
        self.layer = make_layer(device, rows, self.shape[1] * kernel[0] * kernel[1], *weight)

    def input(self, images, height, width, layout=torch.contiguous_format):
        values = torch.randn(images, self.channels, height, width).to(self.layer.codebook)
        return values.contiguous(memory_format=layout)

    def __call__(self, input, path="fastest"):
        layer = self.layer
        return codebook_conv2d(
            input, *layer.weight, self.kernel, layer.bias, **self.options, path=path
        )

    def expected(self, input):
        dense, bias = self.layer.dense().reshape(self.shape), self.layer.bias.double()
        return F.conv2d(input.double(), dense, bias, **self.options)

    def check(self, input, path="fastest"):
        """Each pixel's worst error is small beside that pixel's largest channel."""
        output = self(input, path)
        assert output.dtype == input.dtype
        assert_near(output.movedim(-3, -1), self.expected(input).movedim(-3, -1))
        return output


@pytest.mark.parametrize(("block", "centroids"), FORMATS)
def test_every_format(device, block, centroids):
    conv = Conv(device, 11, weight=(block, centroids, DTYPES[block % 3]))
    input = conv.input(1, 3, 6, LAYOUTS[centroids % 3 % 2])
    for path in PATHS:
        conv.check(input, path)


@each_path
@each_layout
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 0},
        {"padding": (4, 2)},
        {"stride": 2},
        {"stride": (4, 1), "dilation": (1, 2)},
        {"kernel": (1, 1), "padding": 0},
        {"kernel": (1, 1), "padding": 0, "stride": 2},
        {"kernel": (1, 1), "padding": 2, "stride": 3},
        {"kernel": (2, 4), "padding": "same"},
        {"channels": 6, "groups": 3},
        {"channels": 15, "rows": 72, "groups": 3},
        {"channels": 15, "rows": 40, "groups": 5, "kernel": (1, 1), "padding": 0},
        {"channels": 1, "rows": 9},
        {"channels": 70, "rows": 70, "groups": 70, "stride": (1, 2)},
    ],
    ids=str,
)
def test_every_option(device, options, layout, path):
    conv = Conv(device, **options)
    input = conv.input(2, 5, 6, layout)
    output = conv.check(input, path)
    assert conv.channels == 1 or output.is_contiguous(memory_format=layout)


@given(
    channels=st.integers(1, 40),
    rows=st.integers(8, 70),
    kernel=st.just((3, 3)) | st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.just(1) | st.integers(1, 3),
    padding=st.integers(0, 2),
    size=st.tuples(st.integers(1, 2), st.integers(4, 7), st.integers(4, 9)),
    weight=st.tuples(st.integers(1, 20), st.integers(1, 300), st.sampled_from(DTYPES)),
    layout=st.sampled_from(LAYOUTS),
    path=st.sampled_from(["fastest", *PATHS]),
)
def test_any_shape(device, channels, rows, kernel, stride, padding, size, weight, layout, path):
    conv = Conv(device, channels, rows, kernel, weight, stride=stride, padding=padding)
    conv.check(conv.input(*size, layout), path)


@pytest.mark.parametrize("path", ["table", "fused", "winograd", "tiled"])
@each_layout
@pytest.mark.parametrize(
    ("channels", "rows", "size", "options"),
    [
        (70, 50, (3, 37, 41), {}),
        (3, 17, (1, 9, 301), {}),
        (20, 17, (2, 50, 150), {"stride": 2}),
        (128, 300, (1, 7, 7), {}),
        (270, 40, (30, 7, 7), {}),
        (320, 400, (2, 9, 11), {"groups": 10}),
        (150, 150, (2, 19, 23), {"groups": 150, "kernel": (9, 11), "padding": 4}),
        (33, 40, (70, 1, 1), {}),
        (20, 24, (2, 31, 26), {"dilation": (2, 3), "padding": (1, 4)}),
        (512, 100, (3, 7, 7), {"kernel": (1, 1), "padding": 0}),
        (16, 4200, (1, 7, 7), {"kernel": (1, 1), "padding": 0}),
    ],
    ids=str,
)
def test_many_strips_blocks_and_threads(
    natively, six_threads, device, channels, rows, size, options, layout, path
):
    conv = Conv(device, channels, rows, weight=(6, 64), **options)
    conv.check(conv.input(*size, layout), path)


@each_layout
@pytest.mark.parametrize(
    ("channels", "rows"), [(1, 2), (2, 2), (3, 3), (4, 4), (2, 7), (8, 8), (5, 16), (3, 48)]
)
def test_small_groups(natively, channels, rows, layout):
    conv = Conv("cpu", 19 * channels, 19 * rows, weight=(2, 64, DTYPES[rows % 3]), groups=19)
    conv.check(conv.input(2, 9, 11, layout), "tiled")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2}, {"dilation": (3, 2), "padding": (7, 5)}, {"kernel": (1, 4), "padding": 0}],
    ids=str,
)
def test_large_depthwise(natively, six_threads, options, dtype):
    conv = Conv("cpu", 83, 83, weight=(2, 64, dtype), groups=83, **options)
    conv.check(conv.input(2, 20, 101, torch.channels_last), "tiled")


@each_layout
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dilation", [2, (1, 3), 5], ids=str)
def test_dilated_winograd_beside_an_outlier(natively, dilation, dtype, layout):
    conv = Conv("cpu", 9, 20, weight=(9, 64, dtype), dilation=dilation, padding=3)
    input = conv.input(2, 17, 22, layout)
    input[1, 2, 8, 3] = 1000
    conv.check(input, "winograd")


@pytest.mark.parametrize(("block", "centroids"), [(9, 256), (18, 100), (9, 16), (27, 300)])
@pytest.mark.parametrize("size", [(1, 2, 2), (1, 7, 7), (3, 4, 3), (1, 5, 12), (2, 7, 7)], ids=str)
def test_few_tiles_of_whole_filters(natively, device, size, block, centroids):
    conv = Conv(device, 53, 150, weight=(block, centroids))
    conv.check(conv.input(*size, LAYOUTS[size[0] % 2]), "winograd")


@each_path
@pytest.mark.parametrize("size", [30, 150, 1000, -1e9, 1e25])
@pytest.mark.parametrize(("channels", "hit"), [(1, 1), (16, 1), (16, 16)])
def test_outliers_cost_their_neighbours_no_accuracy(device, path, size, channels, hit):
    skip_cudnn(device, path)
    conv = Conv(device, channels, 32)
    input = conv.input(1, 6, 7)
    input[0, :hit, 2, 2] *= size
    input[0, :hit, 5, 0] *= size
    conv.check(input, path)


@each_layout
def test_winograd_gives_up_only_the_rows_near_an_outlier(natively, layout):
    conv = Conv("cpu", 16, 32)
    input = conv.input(2, 30, 20, layout)
    clean = conv(input, "winograd")
    assert not torch.equal(clean, conv(input, "fused"))
    input[0, 0, 1, 1] = input[1, 3, 29, 19] = 1e6
    changed = conv.check(input, "winograd") != clean
    rows = changed.any(1).any(-1).flatten().nonzero().flatten()
    assert rows.tolist() == [0, 1, 2, 3, 58, 59]


@each_path
def test_windows_of_zeros_give_the_bias_exactly(device, path):
    skip_cudnn(device, path)
    conv = Conv(device)
    input = conv.input(1, 5, 9)
    input[..., 5:] = 0
    assert (conv(input, path)[..., 6:] == conv.layer.bias[:, None, None]).all()


@pytest.mark.parametrize("path", ["table", "fused", "winograd"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_and_infinity_stay_in_their_windows(device, path, bad):
    skip_cudnn(device, path)
    conv = Conv(device)
    input = conv.input(2, 5, 6)
    input[1, 4, 0, 5] = bad
    torch.testing.assert_close(
        conv(input, path).double(), conv.expected(input), rtol=1e-3, atol=1e-2, equal_nan=True
    )


def test_no_images_and_no_batch_dimension(device):
    conv = Conv(device)
    conv.check(conv.input(0, 4, 4))
    conv.check(conv.input(1, 4, 4)[0])


@each_path
def test_strided_and_unaligned_input(device, path):
    conv = Conv(device, weight=(4, 256, torch.float16))
    input = conv.input(1, 4, 8)
    for view in input[..., ::2], input.mT, unaligned(input), input[:, :1].expand_as(input):
        conv.check(view, path)


@pytest.mark.parametrize("shape", [(2, 5, 4, 3), (2, 1, 4, 3), (1, 5, 4, 1), (2, 5, 1, 1)], ids=str)
def test_the_output_has_the_format_that_torch_would_give(natively, shape):
    conv = Conv("cpu", shape[1])
    inputs = [torch.empty_permuted(shape, order) for order in itertools.permutations(range(4))]
    for input in *inputs, inputs[0][:, :1].expand(shape):
        weight = torch.zeros(conv.shape)
        expected = F.conv2d(input, weight, padding=1)
        assert conv(input).is_contiguous() == expected.is_contiguous(), input.stride()


@pytest.mark.parametrize("centroids", [1, 3, 100, 300])
def test_damaged_codes_read_some_centroid(device, centroids):
    conv = Conv(device, weight=(9, centroids))
    layer = conv.layer
    layer.codes.view(torch.uint8).random_(256)
    layer.indices = unpack_codes(layer.codes, centroids, *layer.indices.shape)
    for path in PATHS:
        conv.check(conv.input(1, 4, 4), path)


@each_layout
@pytest.mark.parametrize(
    "options",
    [{}, {"kernel": (2, 3), "padding": "same"}, {"channels": 6, "groups": 3, "stride": 2}],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_backward(device, options, layout, autocast):
    conv = Conv(device, **options)
    input = conv.input(2, 4, 5, layout).requires_grad_()
    leaves = [input, *conv.layer.trainable()]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        output = conv(input).relu_()
    expected = conv.expected(input) * (output > 0)
    gradient = torch.randn(21, 1, 1).to(output).expand_as(output)
    exact = torch.autograd.grad(expected, leaves, gradient.double())
    for pair in zip(torch.autograd.grad(output, leaves, gradient), exact, strict=True):
        assert_near(*(each.flatten() for each in pair), TOLERANCE[output.dtype])


@pytest.mark.parametrize("learner", range(4))
def test_one_tensor_learns_and_no_dense_weight_is_held(device, learner):
    conv = Conv(device, 20, weight=(4, 16))
    input, layer = conv.input(1, 3, 3), conv.layer
    leaf = (input, layer.codebook, layer.scales, layer.bias)[learner].requires_grad_()
    output = conv(input)
    assert max(tensor.numel() for tensor in output.grad_fn.saved_tensors) < 21 * 180
    ours, exact = (torch.autograd.grad(y.sum(), leaf)[0] for y in (output, conv.expected(input)))
    assert_near(ours.flatten(), exact.flatten())


def test_second_derivatives(device):
    conv = Conv(device, 2, 3, weight=(2, 4))
    input = conv.input(1, 3, 3).requires_grad_()
    leaves = [input, *conv.layer.trainable()]

    def second(output):
        first = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    for ours, exact in zip(second(conv(input)), second(conv.expected(input)), strict=True):
        assert_near(ours.flatten(), exact.flatten())


@pytest.mark.slow
@each_layout
def test_transforms_and_batched_gradients(device, layout):
    conv = Conv(device, 2, 3, weight=(2, 4))
    conv.layer.trainable()
    input = conv.input(2, 3, 3, layout)
    assert_near(torch.vmap(lambda image: conv(image))(input), conv.expected(input))
    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(conv.expected, input)
    assert_near(jacobian(conv, input, vectorize=True).flatten(), expected.flatten())
    assert_near(torch.func.jacfwd(lambda x: conv(x))(input).flatten(), expected.flatten())


def test_errors_name_what_is_wrong(device):
    conv = Conv(device, padding=0)
    with pytest.raises(ValueError, match=r"\(1, 5, 2, 9\).*too small"):
        conv(conv.input(1, 2, 9))
    with pytest.raises(ValueError, match="take codes of shape"):
        conv(conv.input(1, 4, 4)[:, :4])
    with pytest.raises(ValueError, match=r"\(4, 4\) does not fit"):
        conv(conv.input(1, 4, 4)[0, 0])
    with pytest.raises(TypeError, match=r"float16.*float32"):
        conv(conv.input(1, 4, 4).half())
    with pytest.raises(ValueError, match="input is on meta"):
        conv(conv.input(1, 4, 4).to("meta"))
    conv.layer.scales = conv.layer.scales.to("meta")
    with pytest.raises(ValueError, match="scales is on meta"):
        conv(conv.input(1, 4, 4))


@pytest.mark.slow
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("path", [0, 2, 3])
@pytest.mark.parametrize("size", [1, 5])
def test_opcheck(device, last, path, size):
    conv = Conv(device)
    window = [3, 3], [1, 1], [1] * 4, [1, 1], 1
    operands = conv.input(2, size, size, LAYOUTS[last]), *conv.layer.weight, conv.layer.bias
    torch.library.opcheck(conv2d_op, (*operands, *window, last, path))


@pytest.mark.slow
@each_layout
def test_compiles_without_a_break(device, layout):
    conv = Conv(device)
    leaves = conv.layer.trainable()
    compiled = torch.compile(lambda x: conv(x).relu(), fullgraph=True, backend="aot_eager")
    for size in (2, 5, 6), (3, 8, 7):
        input = conv.input(*size, layout)
        outputs = compiled(input), conv(input).relu()
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in outputs))


@pytest.mark.gpu
@each_path
@each_layout
def test_on_a_side_stream_and_in_a_graph(path, layout):
    conv = Conv("cuda", 256, 256, weight=(9, 256, torch.float16))
    input = conv.input(1, 7, 7, layout)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        conv.check(input, path)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = conv(input, path)
    input.normal_()
    graph.replay()
    assert torch.equal(output, conv(input, path))
