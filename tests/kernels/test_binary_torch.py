"""The binary ops among torch's features: gradients, autocast, compilers, streams, and misuse."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from compresslib.ops.binary import (
    BinaryWeight,
    binary_conv2d,
    binary_linear,
    binary_sign,
    pack_signs,
    unpack_signs,
)

ops = torch.ops.compresslib
both_inputs = pytest.mark.parametrize("binary_input", [False, True], ids=["float", "xnor"])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# The packed function, torch's own, the shapes of input and weight, and options.
LAYERS = {
    "linear": (binary_linear, F.linear, (3, 2, 40), (5, 40), {}),
    "conv": (binary_conv2d, F.conv2d, (3, 4, 6, 5), (10, 2, 3, 3), {"stride": 2, "groups": 2}),
    "same": (binary_conv2d, F.conv2d, (3, 3, 4, 4), (4, 3, 2, 3), {"padding": "same"}),
}


class Layer(torch.nn.Module):
    def __init__(self, kind, binary_input, device, dtype=torch.float32):
        super().__init__()
        self.function, self.dense_function, self.input_shape, self.shape, self.options = LAYERS[
            kind
        ]
        self.binary_input = binary_input
        self.signs = binary_sign(torch.randn(self.shape, device=device)).to(dtype)
        self.bits = torch.nn.Buffer(pack_signs(self.signs).bits)
        self.scale = torch.nn.Parameter(self.signs.new_tensor(range(self.shape[0])) - 1)
        self.bias = torch.nn.Parameter(torch.randn_like(self.scale))

    def sample(self):
        return self.signs.new_empty(self.input_shape).normal_().requires_grad_()

    def forward(self, input):
        weight = BinaryWeight(self.bits, self.scale, self.shape)
        return self.function(
            input, weight, self.bias, **self.options, binary_input=self.binary_input
        )

    def dense(self, input):
        if self.binary_input:
            clipped = input * (input.abs() <= 1)
            input = torch.where(input < 0, -1, 1).to(input.dtype) + (clipped - clipped.detach())
        weight = (self.signs.movedim(0, -1) * self.scale).movedim(-1, 0)
        return self.dense_function(input, weight, self.bias, **self.options)

    def results(self, function, input):
        output = function(input)
        gradient = torch.linspace(-1, 2, output.shape[-1]).to(output).expand_as(output)
        return output, *torch.autograd.grad(output, [input, self.scale, self.bias], gradient)


@pytest.fixture(params=LAYERS)
def kind(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_sign_passes_gradients_up_to_a_magnitude_of_one(device, dtype):
    beyond = 1 + torch.finfo(dtype).eps
    values = [-beyond, -1, -0.0, 0.5, 1, beyond] * 9
    values = torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
    binary_sign(values).sum().backward()
    assert values.grad.tolist() == [0, 1, 1, 1, 1, 0] * 9
    assert binary_sign(values / 0)[2].isnan()


@both_inputs
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.03), (torch.bfloat16, 0.2)]
)
def test_gradients_match_the_dense_layer(device, kind, binary_input, dtype, tolerance):
    layer = Layer(kind, binary_input, device, dtype)
    input = layer.sample()
    if input.dim() == 4 and dtype == torch.float16:
        input = input.to(memory_format=torch.channels_last)
    expected = layer.results(layer.dense, input)
    assert_close(layer.results(layer, input), expected, atol=tolerance, rtol=tolerance / 10)


@both_inputs
def test_gradients_match_finite_differences(device, kind, binary_input):
    layer = Layer(kind, binary_input, device, torch.float64)
    input = layer.sample().requires_grad_(not binary_input)
    arguments = (input, layer.scale, layer.bias)
    assert torch.autograd.gradcheck(lambda x, *_: layer(x), arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x, *_: layer(x), arguments, fast_mode=True)


def test_scale_has_a_gradient_through_unpacking(device):
    latent = torch.randn(3, 2, 2, 5, device=device)
    scale = torch.randn(3, device=device, requires_grad=True)
    unpack_signs(pack_signs(latent, scale)).sum().backward()
    assert_close(scale.grad, latent.sign().sum((1, 2, 3)))


@both_inputs
def test_output_may_be_changed_in_place(device, kind, binary_input):
    layer = Layer(kind, binary_input, device)
    input = layer.sample()
    input = input.to(memory_format=torch.channels_last) if input.dim() == 4 else input
    assert_close(
        layer.results(lambda x: layer(x).mul_(2), input),
        layer.results(lambda x: layer(x) * 2, input),
    )


@both_inputs
def test_autocast(device, kind, binary_input):
    layer = Layer(kind, binary_input, device)
    input = layer.sample()
    with torch.autocast(device, torch.bfloat16):
        found, expected = layer.results(layer, input), layer.results(layer.dense, input)
    assert found[0].dtype == torch.bfloat16
    assert_close(found, expected, atol=0.2, rtol=0.02)


def test_autocast_takes_signs_before_it_rounds(device):
    ones = torch.ones(1, 8, device=device)
    with torch.autocast(device, torch.float16):
        assert binary_linear(-1e-30 * ones, pack_signs(ones), binary_input=True) == -8


@both_inputs
def test_meta_tensors_give_the_shape(kind, binary_input):
    layer = Layer(kind, binary_input, "cpu")
    input = layer.sample()
    assert layer(input).shape == layer.to("meta")(input.to("meta")).shape


@pytest.mark.slow
def test_opcheck(device):
    dense, bias = torch.randn(6, 36, device=device), torch.randn(6, device=device)
    bits, scale, _ = pack_signs(dense)
    images = torch.randn(2, 4, 4, 4, device=device)
    window = ([3, 3], [1, 2], [1, 0, 1, 0], [1, 1], 1)
    for op, arguments in [
        (ops.binary_pack, (dense,)),
        (ops.binary_unpack, (bits, scale, 36, torch.float16)),
        (ops.binary_linear, (dense, bits, scale, bias, False, torch.float32)),
        (ops.binary_linear, (dense, bits, scale, None, True, torch.float16)),
        (ops.binary_conv2d, (images, bits, scale, bias, *window, False, torch.float32)),
        (ops.binary_conv2d, (images, bits, scale, None, *window, True, torch.bfloat16)),
    ]:
        torch.library.opcheck(op.default, arguments)


@pytest.mark.slow
@both_inputs
def test_compiles_without_a_graph_break(device, kind, binary_input):
    torch.compiler.reset()
    layer = Layer(kind, binary_input, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    input = layer.sample()
    for batch in (input, input[:2].detach().requires_grad_()):
        assert_close(layer.results(compiled, batch), layer.results(layer, batch))
    with torch.no_grad():
        assert_close(compiled(input), layer(input))


@pytest.mark.slow
@both_inputs
def test_exports_with_a_free_batch_size_and_any_strides(device, kind, binary_input):
    layer = Layer(kind, binary_input, device)
    input = layer.sample().detach()
    program = torch.export.export(layer, (input,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    for other in input[:2], input.mT.contiguous().mT, input.repeat_interleave(2, -1)[..., ::2]:
        assert_close(program.module()(other), layer(other))


@pytest.mark.gpu
@both_inputs
@pytest.mark.parametrize("repeats", [1, 1000])
def test_side_stream_and_graph_replay(kind, binary_input, repeats):
    layer = Layer(kind, binary_input, "cuda").requires_grad_(False)
    input = torch.cat([layer.sample().detach()] * repeats)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000)
        aside = layer(input.neg_())
    stream.synchronize()
    assert_close(aside, layer(input))
    with torch.cuda.graph(graph):
        replayed = layer(input)
    input.normal_()
    graph.replay()
    assert_close(replayed, layer(input))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@both_inputs
def test_second_gpu(kind, binary_input):
    layer = Layer(kind, binary_input, "cuda:0")
    input = layer.sample()
    assert_close(layer(input).to("cuda:1"), layer.to("cuda:1")(input.to("cuda:1")))


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    input = torch.randn(2**31 // 2**18 + 3, 64, 64, 64, device="cuda", dtype=torch.float16)
    filters = pack_signs(input[:64, :, :3, :3])
    for images in (input, input.permute(0, 3, 1, 2)):
        last = binary_conv2d(images, filters, padding=1, binary_input=True)[-1].clone()
        assert torch.equal(last, binary_conv2d(images[-1], filters, padding=1, binary_input=True))
    rows = input.view(-1, 2**15)
    weight = pack_signs(rows)
    assert torch.equal(unpack_signs(weight)[-16:], unpack_signs(pack_signs(rows[-16:])))
    for binary_input in (False, True):
        last = binary_linear(rows[:3], weight, binary_input=binary_input)[:, -16:]
        tail = pack_signs(rows[-16:])
        expected = binary_linear(rows[:3], tail, binary_input=binary_input)
        assert_close(last, expected, atol=0.01, rtol=0.002)
        last = binary_linear(rows, tail, binary_input=binary_input)[-3:]
        expected = binary_linear(rows[-3:], tail, binary_input=binary_input)
        assert_close(last, expected, atol=0.01, rtol=0.002)


def test_mistakes_are_named(device):
    rows, images = torch.ones(2, 40, device=device), torch.ones(1, 4, 3, 3, device=device)
    weight, filters = pack_signs(rows), pack_signs(images)
    for message, call in {
        r"\(2, 39\).*\(2, 40\)": lambda: binary_linear(rows[:, 1:], weight),
        r"bias must have shape \(2,\), not \(40,\)": lambda: binary_linear(rows, weight, rows[0]),
        r"scale must have shape \(2,\)": lambda: pack_signs(rows, rows[0]),
        r"\(1, 4, 16\).*\(1, 2, 16\)": lambda: unpack_signs(weight._replace(shape=(2, 100))),
        "input must be a floating.*int64": lambda: binary_linear(rows.long(), weight),
        "input is on meta": lambda: binary_linear(rows.to("meta"), weight),
        "bias is on meta": lambda: binary_linear(rows, weight, rows[:, 0].to("meta")),
        r"shape \(\) does not fit": lambda: binary_linear(rows[0, 0], weight),
        "BinaryWeight from pack_signs": lambda: binary_linear(rows, rows),
        r"2 dimensions.*\(1, 4, 3, 3\)": lambda: binary_linear(rows, filters),
        r"none empty, not \(0, 40\)": lambda: pack_signs(rows[:0]),
        "in 2 groups": lambda: binary_conv2d(images, filters, groups=2),
        "too small": lambda: binary_conv2d(images, filters, dilation=2),
        "too small for": lambda: binary_conv2d(images, filters, dilation=2, binary_input=True),
        "in 1 groups": lambda: binary_conv2d(images[:, 1:], filters, binary_input=True),
        "stride must be": lambda: binary_conv2d(images, filters, stride=0),
        "stride of 2": lambda: binary_conv2d(images, filters, stride=2, padding="same"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_direct_calls_cannot_reach_foreign_memory(device):
    rows = torch.ones(20, 40, device=device)
    bits, scale, _ = pack_signs(rows)
    with pytest.raises(RuntimeError, match="bits must have shape"):
        ops.binary_linear(rows, bits[:1], scale, None, True, torch.float32)
    with pytest.raises(RuntimeError, match="scale must be float32"):
        ops.binary_linear(rows, bits, scale.char(), None, True, torch.float32)
    with pytest.raises(RuntimeError, match="stride must be"):
        window = ([1, 1], [0, 1], [0] * 4, [1, 1], 1)
        ops.binary_conv2d(rows[None, None], bits, scale, None, *window, True, torch.float32)
