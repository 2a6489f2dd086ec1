import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compresslib as cl
from compresslib.nn import BinaryConv2d, BinaryLinear

each_kind = pytest.mark.parametrize("kind", ["linear", "conv"])
each_input = pytest.mark.parametrize("activations", [False, True])
each_form = pytest.mark.parametrize("frozen", [False, True])


def layer_and_input(kind, device="cpu", **settings):
    if kind == "linear":
        return BinaryLinear(70, 19, device=device, **settings), torch.randn(5, 70, device=device)
    layer = BinaryConv2d(5, 6, 3, padding=1, device=device, **settings)
    return layer, torch.randn(2, 5, 6, 7, device=device)


def signs(values):
    return torch.where(values < 0, -1.0, 1.0).to(values)


def assert_matches_torch(layer, inputs):
    """Outputs and gradients, against torch's own layer with the scaled signs as its weight."""
    dense = layer.dense_type(**layer.options_of(layer), device=inputs.device, dtype=inputs.dtype)
    latent = layer.latent.detach()
    scales = latent.abs().mean(tuple(range(1, latent.dim())), keepdim=True)
    dense.weight, dense.bias = nn.Parameter(signs(latent) * scales), copy.deepcopy(layer.bias)
    ours, theirs = inputs.clone().requires_grad_(), inputs.clone().requires_grad_()
    clipped = theirs.clamp(-1, 1)
    expected = dense(signs(theirs) + (clipped - clipped.detach()) if layer.activations else theirs)
    output, gradient = layer(ours).relu_(), torch.randn_like(expected)
    torch.testing.assert_close(output, expected.relu(), rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(
        torch.autograd.grad(output, [ours, *layer.parameters()], gradient),
        torch.autograd.grad(expected, [theirs, *dense.parameters()], gradient * (output > 0)),
        rtol=5e-3,
        atol=2e-2 if inputs.is_cuda else 1e-4,
    )
    assert torch.equal(cl.freeze(copy.deepcopy(layer))(inputs), layer.eval()(inputs))


@each_input
@pytest.mark.parametrize("shape", [(5, 70), (70,), (0, 70), (2, 3, 70)])
def test_linear_matches_torch(shape, activations, device):
    layer = BinaryLinear(70, 19, activations=activations, device=device)
    assert_matches_torch(layer, torch.randn(shape, device=device))


@each_input
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": (1, 2), "bias": False},
        {"padding": "same"},
        {"padding": "valid", "dilation": 2, "groups": 2},
        {"padding": "same", "padding_mode": "reflect"},
        {"padding": 1, "padding_mode": "circular", "groups": 4},
        {"padding": 2, "padding_mode": "replicate", "stride": (1, 3)},
    ],
)
def test_every_convolution_option(options, activations, device):
    layer = BinaryConv2d(4, 8, (2, 3), **options, activations=activations, device=device)
    for shape in (2, 4, 7, 9), (4, 7, 9), (0, 4, 7, 9):
        assert_matches_torch(layer, torch.randn(shape, device=device))
    images = torch.randn(2, 7, 9, 4, device=device).permute(0, 3, 1, 2)
    assert_matches_torch(layer.to(memory_format=torch.channels_last), images)


def test_second_derivatives_reach_the_latent_weights():
    layer, inputs = layer_and_input("linear")
    dense, gradients = cl.decompress(layer), []
    for model in layer, dense:
        (slope,) = torch.autograd.grad(
            model(inputs.requires_grad_()).tanh().sum(), inputs, create_graph=True
        )
        gradients.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@each_form
def test_both_zeros_are_plus_one(frozen, device):
    layer = BinaryLinear(4, 1, bias=False, activations=True, frozen=frozen, device=device)
    layer.set_weight(torch.tensor([[0.0, -0.0, 1, -1]], device=device))
    inputs = torch.tensor([[0.0, -0.0, 0.0, -0.0], [-1, -1, -0.0, 0.0]], device=device)
    assert layer.weight.tolist() == [[0.5, 0.5, 0.5, -0.5]]
    assert layer(inputs).tolist() == cl.decompress(layer)(inputs).tolist() == [[1], [-1]]


@each_input
@each_form
@pytest.mark.parametrize("channels", [1, 65])
def test_padding_is_neither_sign(channels, frozen, activations, device):
    layer = BinaryConv2d(
        channels, 1, 3, padding=1, bias=False, activations=activations, frozen=frozen, device=device
    )
    layer.set_weight(torch.ones(1, channels, 3, 3, device=device))
    output = layer(torch.ones(1, channels, 3, 3, device=device))
    assert (output[0, 0] / channels).tolist() == [[4, 6, 4], [6, 9, 6], [4, 6, 4]]


def test_weights_beyond_one_keep_their_scale():
    layer, weight = BinaryLinear(50, 3), 10 * torch.randn(3, 50)
    layer.set_weight(weight)
    assert layer.latent.abs().max() <= 1
    torch.testing.assert_close(layer.weight, signs(weight) * weight.abs().mean(1, keepdim=True))


def test_signs_are_drawn_with_the_hard_sigmoid_in_train_mode_alone(device):
    layer = BinaryLinear(5, 20_001, bias=False, stochastic=True, device=device)
    values = torch.tensor([-1.2, -0.5, 1e-3, 0.8, 2.499], device=device)  # of mean magnitude 1
    layer.set_weight(torch.logspace(-4, 1, 20_001, device=device)[:, None] * values)
    ones = torch.eye(5, device=device)
    means = (layer(ones) / layer.packed().scale).mean(1)
    torch.testing.assert_close(means, values.clamp(-1, 1), rtol=0, atol=0.025)
    torch.testing.assert_close(means[[0, -1]], values[[0, -1]].sign())
    assert not torch.equal(layer(ones), layer(ones))
    assert torch.equal(signs(cl.decompress(layer).weight), signs(layer.latent))
    assert torch.equal(layer.eval()(ones), cl.freeze(copy.deepcopy(layer)).train()(ones))


def test_backward_uses_the_signs_that_were_drawn():
    layer, inputs = BinaryLinear(9, 7, bias=False, stochastic=True), torch.eye(9).requires_grad_()
    drawn = layer(inputs)
    layer(inputs)
    drawn.sum().backward()
    torch.testing.assert_close(inputs.grad[0], drawn.sum(1))


@each_kind
def test_freezing_keeps_bits_scales_and_bias_and_can_be_undone(kind, device):
    layer, inputs = layer_and_input(kind, device)
    expected = layer(inputs)
    assert cl.freeze(layer) is layer
    assert list(layer.state_dict()) == ["scales", "bias", "bits"]
    assert not any(map(torch.is_tensor, vars(layer).values()))
    layer(inputs).square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    assert list(cl.unfreeze(layer).state_dict()) == ["latent", "bias", "gains"]
    torch.testing.assert_close(layer(inputs), expected)


@each_form
def test_a_parent_may_read_the_weight_but_not_assign_it(frozen):
    layer, inputs = layer_and_input("linear", frozen=frozen)
    parameters = list(layer.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(F.linear(inputs, layer.weight, layer.bias).square().sum(), parameters),
        torch.autograd.grad(layer(inputs).square().sum(), parameters),
        rtol=1e-4,
        atol=1e-4,
    )
    with pytest.raises(AttributeError, match="cannot be assigned"):
        layer.weight = nn.Parameter(torch.zeros(19, 70))


@each_kind
@each_input
@each_form
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts_and_autocast(kind, activations, frozen, dtype, device):
    layer, inputs = layer_and_input(kind, device, activations=activations, frozen=frozen)
    expected, cast = layer(inputs), copy.deepcopy(layer).to(dtype)
    assert torch.equal(cast.packed().bits, layer.packed().bits)
    output = cast(inputs.to(dtype))
    torch.testing.assert_close(output, expected.to(dtype), rtol=0.03, atol=0.03)
    with torch.autocast(device, torch.bfloat16):
        lowered = layer(inputs)
        with torch.inference_mode():
            assert torch.equal(layer(inputs), lowered)
    torch.testing.assert_close(lowered, expected.bfloat16(), rtol=0.03, atol=0.03)
    wanted = torch.autograd.grad(expected.sum(), list(layer.parameters()))
    for model, result in (cast, output), (layer, lowered):
        found = torch.autograd.grad(result.sum(), list(model.parameters()))
        torch.testing.assert_close(found, wanted, rtol=0.05, atol=0.5, check_dtype=False)


@each_kind
@each_form
@pytest.mark.parametrize("other_frozen", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_and_pickle(kind, frozen, other_frozen, assign):
    layer, inputs = layer_and_input(kind, frozen=frozen)
    other, _ = layer_and_input(kind, "meta" if assign else "cpu", frozen=other_frozen)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True), strict=assign, assign=assign)
    assert other.frozen == frozen
    assert torch.equal(other(inputs), layer(inputs))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(inputs), layer(inputs))


@pytest.mark.slow
@each_kind
@each_form
def test_compiles_and_exports_whole(kind, frozen):
    torch.compiler.reset()
    layer, inputs = layer_and_input(kind, frozen=frozen, activations=frozen == (kind == "conv"))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    size = torch.export.Dim("size")
    exported = torch.export.export(layer, (inputs,), dynamic_shapes=({0: size},)).module()
    for batch in inputs, torch.cat([inputs, -inputs]):
        torch.testing.assert_close(exported(batch), layer(batch))
        results = [
            (output, torch.autograd.grad(output.square().sum(), list(layer.parameters())))
            for output in (compiled(batch), layer(batch))
        ]
        torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", [BinaryLinear, cl.nn.CodebookLinear])
@torch.no_grad()
def test_vmap(kind):
    layer, inputs = kind(8, 4), torch.randn(3, 2, 8)
    torch.testing.assert_close(torch.vmap(layer)(inputs), layer(inputs), rtol=1e-3, atol=1e-3)


def test_prints_as_torchs_layer_with_its_own_settings():
    options = {"stride": 2, "padding": 1, "bias": False, "padding_mode": "reflect"}
    shown = BinaryConv2d(2, 4, 3, **options, activations=True).extra_repr()
    assert shown == nn.Conv2d(2, 4, 3, **options).extra_repr() + ", activations=True"


def test_misuse_is_named():
    layer = BinaryLinear(22, 9)
    with pytest.raises(ValueError, match=r"\(5, 21\).*\(9, 22\)"):
        layer(torch.randn(5, 21))
    with pytest.raises(ValueError, match=r"\(9, 22\), not \(22, 9\)"):
        layer.set_weight(torch.zeros(22, 9))
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(BinaryLinear(22, 10, frozen=True).state_dict())
    assert not layer.frozen
    with pytest.raises(ValueError, match="needs activations"):
        BinaryLinear(22, 9, centre=True)


def test_a_state_dict_carries_how_inputs_are_taken_and_the_shape():
    layer, inputs = BinaryLinear(120, 10, activations=True, centre=True), torch.rand(4, 120)
    file = io.BytesIO()
    torch.save(cl.freeze(nn.Sequential(layer)).state_dict(), file)
    file.seek(0)
    state, other = torch.load(file, weights_only=True), nn.Sequential(BinaryLinear(120, 10))
    other.load_state_dict(state)
    assert torch.equal(other(inputs), layer(inputs))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0.weight: \(10, 120\)"):
        nn.Sequential(BinaryLinear(100, 10, frozen=True)).load_state_dict(state)


def test_freezing_clips_and_works_in_inference_mode():
    layer = BinaryLinear(8, 3)
    layer.latent.data.fill_(20)
    with torch.inference_mode():
        cl.freeze(layer)
    assert layer.scales.tolist() == [1, 1, 1]
    layer(torch.randn(2, 8)).sum().backward()
    assert layer.scales.grad.any()
