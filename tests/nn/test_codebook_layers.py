import copy
import io
import pickle

import pytest
import torch

import compresslib as cl
from compresslib.nn import CodebookConv2d, CodebookLinear


def layer_and_input(kind, device="cpu"):
    if kind == "linear":
        return CodebookLinear(22, 9, centroids=16, device=device), torch.randn(5, 22, device=device)
    return CodebookConv2d(4, 6, 3, block=9, centroids=300, device=device), torch.randn(
        2, 4, 6, 6, device=device
    )


each_kind = pytest.mark.parametrize("kind", ["linear", "conv"])


@each_kind
def test_holds_only_codes_codebook_scales_and_bias(kind, device):
    layer, inputs = layer_and_input(kind, device)
    layer(inputs).square().sum().backward()
    assert set(layer.state_dict()) == {"codes", "codebook", "scales", "bias"}
    assert not any(map(torch.is_tensor, vars(layer).values()))
    assert all(parameter.grad.any() for parameter in layer.parameters())
    rows = layer.codebook[layer.indices().long()].flatten(1)[:, : layer.columns]
    torch.testing.assert_close(layer.weight.flatten(1), rows * layer.scales[:, None])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": (1, 2), "bias": False},
        {"padding": "same", "dilation": 2, "groups": 2},
        {"padding": "same", "padding_mode": "reflect"},
        {"padding": 1, "padding_mode": "circular", "groups": 4},
    ],
)
def test_every_convolution_option(options, device):
    layer = CodebookConv2d(4, 8, (2, 3), **options, device=device)
    for shape in (2, 4, 7, 9), (4, 7, 9), (0, 4, 7, 9):
        inputs = torch.randn(shape, device=device)
        torch.testing.assert_close(
            layer(inputs), cl.decompress(layer)(inputs), rtol=2e-3, atol=2e-3
        )


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts_and_autocast(kind, dtype, device):
    layer, inputs = layer_and_input(kind, device)
    expected, cast = layer(inputs), copy.deepcopy(layer).to(dtype)
    assert torch.equal(cast.codes, layer.codes)
    torch.testing.assert_close(cast(inputs.to(dtype)), expected.to(dtype), rtol=0.03, atol=0.03)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(layer(inputs), expected.bfloat16(), rtol=0.03, atol=0.03)


@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_and_pickle(kind, assign):
    (layer, inputs), (other, _) = layer_and_input(kind), layer_and_input(kind)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    assert torch.equal(other(inputs), layer(inputs))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(inputs), layer(inputs))


@pytest.mark.slow
@each_kind
def test_compiles_whole(kind):
    layer, inputs = layer_and_input(kind)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(inputs), layer(inputs))


def test_misuse_is_named():
    layer = CodebookLinear(22, 9)
    with pytest.raises(AttributeError, match="decompress"):
        layer.weight = torch.nn.Parameter(torch.zeros(9, 22))
    with pytest.raises(RuntimeError, match=r"22 input features.*\(5, 21\)"):
        layer(torch.randn(5, 21))
    with pytest.raises(RuntimeError, match=r"\(1, 3, 5, 5\) does not fit.*\(6, 4, 1, 1\)"):
        CodebookConv2d(4, 6, 1)(torch.randn(1, 3, 5, 5))
    with pytest.raises(ValueError, match="centroids must be"):
        CodebookLinear(22, 9, centroids=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_exported_graph_takes_other_sizes_and_strides(layout):
    model = torch.nn.Sequential(CodebookConv2d(4, 6, 3), CodebookLinear(7, 5)).requires_grad_(False)
    example = torch.randn(2, 4, 9, 9).contiguous(memory_format=layout)
    sizes = dict.fromkeys((0, 2), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(model, (example,), dynamic_shapes=(sizes,)).module()
    for inputs in torch.randn(3, 4, 14, 9), torch.randn(4, 5, 9, 4).permute(0, 3, 1, 2):
        torch.testing.assert_close(exported(inputs), model(inputs), rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu"):
        torch.testing.assert_close(exported(inputs), model(inputs))


@torch.no_grad()
def test_a_pruned_entry_is_read_as_zero_even_once_it_has_moved():
    layer, input = CodebookLinear(9, 5, block=1, centroids=4), torch.randn(2, 9)
    layer.codebook[0] = 0
    layer.find_pruning()
    expected = layer(input)
    graphs = torch.compile(layer, backend="eager"), torch.export.export(layer, (input,)).module()
    graphs[0](input)
    for module in layer, *graphs:
        module.codebook.data[0] = 3
        torch.testing.assert_close(module(input), expected)
