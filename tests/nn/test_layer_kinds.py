"""Every codebook layer beyond Linear and Conv2d does what the torch layer of its weight does."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compresslib as cl
from compresslib.nn.gpt2 import CodebookTransposedLinear

# The layer's class, its arguments, and the shape of one sample; None for tokens.
KINDS = {
    "conv1d": (cl.nn.CodebookConv1d, (4, 6, 3), {"stride": 2, "padding": 2}, (4, 11)),
    "conv1d same": (cl.nn.CodebookConv1d, (4, 6, 4), {"padding": "same", "groups": 2}, (4, 9)),
    "conv1d reflect": (cl.nn.CodebookConv1d, (4, 4, 3, 1, 2, 2, 4, False, "reflect"), {}, (4, 9)),
    "conv3d": (cl.nn.CodebookConv3d, (2, 6, (1, 2, 3)), {"padding": 1, "groups": 2}, (2, 3, 4, 5)),
    "conv3d circular": (
        cl.nn.CodebookConv3d,
        (2, 3, 3, 2, 1, 1, 1, True, "circular"),
        {},
        (2, 3, 4, 5),
    ),
    "transposed1d": (cl.nn.CodebookConvTranspose1d, (4, 6, 5, 3, 1, 2), {}, (4, 7)),
    "transposed2d": (cl.nn.CodebookConvTranspose2d, (4, 6, (2, 3), 2, 1, 1, 2), {}, (4, 5, 6)),
    "transposed3d": (cl.nn.CodebookConvTranspose3d, (3, 2, 2), {"dilation": 2}, (3, 2, 3, 4)),
    "gpt2": (CodebookTransposedLinear, (7, 10), {}, (3, 10)),
    "gpt2 square": (CodebookTransposedLinear, (8, 8), {}, (8,)),
    "embedding": (cl.nn.CodebookEmbedding, (70, 10), {"padding_idx": 3, "centroids": 5}, None),
    "embedding wide": (
        cl.nn.CodebookEmbedding,
        (70, 9),
        {"scale_grad_by_freq": True, "centroids": 300},
        None,
    ),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def layer_and_input(kind, device="cpu", batch=(2,)):
    make, args, options, shape = KINDS[kind]
    layer = make(*args, **options, device=device)
    if shape is None:
        return layer, torch.randint(70, (*batch, 40), device=device)
    return layer, torch.randn(*batch, *shape, device=device)


@each_kind
@pytest.mark.parametrize("batch", [(2,), (), (0,)])
def test_outputs_and_gradients_are_those_of_the_dense_layer(kind, batch, device):
    layer, inputs = layer_and_input(kind, device, batch)
    dense = cl.decompress(layer)
    assert repr(dense).partition("(")[2][:-1] in repr(layer)
    assert torch.equal(layer.weight, dense.weight)
    output = layer(inputs)
    expected = torch.func.functional_call(dense, {"weight": layer.weight}, inputs)
    assert output.is_contiguous()
    assert_close(output, expected, rtol=2e-3, atol=2e-3)
    trained = layer.codebook, layer.scales
    gradients = [torch.autograd.grad(each.square().sum(), trained) for each in (output, expected)]
    assert_close(*gradients, rtol=1e-2, atol=2e-2)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts_copies_and_autocast(kind, dtype, device):
    layer, inputs = layer_and_input(kind, device)
    expected, cast = layer(inputs), pickle.loads(pickle.dumps(copy.deepcopy(layer).to(dtype)))
    assert torch.equal(cast.codes, layer.codes)
    found = cast(inputs.to(dtype) if inputs.is_floating_point() else inputs)
    assert_close(found, expected.to(dtype), rtol=0.03, atol=0.03)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        assert_close(layer(inputs), cl.decompress(layer)(inputs), rtol=0.03, atol=0.03)


@pytest.mark.slow
def test_all_compile_whole_and_export_at_two_batch_sizes():
    class All(nn.ModuleList):
        def forward(self, inputs):
            return [layer(input) for layer, input in zip(self, inputs, strict=True)]

    def inputs(batch):
        return [layer_and_input(kind, batch=(batch,))[1] for kind in KINDS]

    model = All(layer_and_input(kind)[0] for kind in KINDS)
    sizes = [{0: torch.export.Dim.DYNAMIC}] * len(KINDS)
    with torch.no_grad():
        exported = torch.export.export(model, (inputs(2),), dynamic_shapes=(sizes,)).module()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for batch in inputs(2), inputs(5):
        assert_close(compiled(batch), model(batch), rtol=1e-4, atol=1e-4)
        assert_close(exported(batch), model(batch), rtol=1e-4, atol=1e-4)


def test_a_transposed_convolution_takes_an_output_size():
    layer, inputs = cl.nn.CodebookConvTranspose2d(4, 6, 3, 2, 1), torch.randn(1, 4, 5, 5)
    assert layer(inputs).shape[2:] == (9, 9)
    assert_close(layer(inputs, output_size=(10, 9)), cl.decompress(layer)(inputs, (10, 9)))


@pytest.mark.parametrize("token", [-1, 70, 100])
def test_a_token_beyond_the_vocabulary_is_refused(token):
    with pytest.raises(IndexError, match="out of range"):
        cl.nn.CodebookEmbedding(70, 8)(torch.tensor([0, token]))


def test_embeddings_of_scalars_int32_padding_and_limited_norm():
    layer = cl.nn.CodebookEmbedding(20, 8, padding_idx=-1, max_norm=2.5)
    tokens = torch.arange(20, dtype=torch.int32)
    assert_close(layer(tokens), cl.decompress(layer)(tokens))
    assert torch.equal(layer(torch.tensor(19)), torch.zeros(8))


def test_the_decoded_weight_cannot_be_assigned():
    with pytest.raises(AttributeError, match="decompress"):
        cl.nn.CodebookEmbedding(20, 8).weight = nn.Parameter(torch.zeros(20, 8))
