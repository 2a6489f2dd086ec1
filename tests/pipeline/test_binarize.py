import copy
import pickle

import pytest
import torch
from models import (
    convnet,
    correlated,
    error,
    images,
    layers,
    mlp,
    needs_greenlet,
    snapshot,
    trained_convnet,
)
from torch import nn
from torch.nn import functional as F

import compresslib as cl
from compresslib.nn import BinaryConv2d, BinaryLinear, CodebookLinear


def binary_layers(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, BinaryLinear | BinaryConv2d)}


def centring(model):
    return {name for name, layer in binary_layers(model).items() if layer.centre}


def test_a_trainable_copy_with_the_first_and_last_layers():
    model = trained_convnet()
    model[8].bias.requires_grad_(False)
    before, binary = snapshot(model), cl.binarize(model)
    assert snapshot(model) == before
    assert list(binary_layers(binary)) == ["0", "3", "8"]
    assert not any(module.training for module in binary.modules())
    assert torch.equal(binary[3].latent, model[3].weight)
    assert torch.equal(binary[8].bias, model[8].bias)
    assert not binary[8].bias.requires_grad
    assert not {p.data_ptr() for p in binary.parameters()} & {
        p.data_ptr() for p in model.parameters()
    }


def test_rules_choose_for_each_layer():
    rules = {"0": cl.Dense(torch.float16), nn.Linear: cl.Binary()}
    binary = cl.binarize(convnet(), activations=True, stochastic=True, rules=rules)
    assert (binary[3].activations, binary[3].stochastic) == (True, True)
    assert (binary[8].activations, binary[8].stochastic) == (False, False)
    found = layers(cl.freeze(binary))
    assert [found[name].method for name in "038"] == ["dense float16", "binary, XNOR", "binary"]


def test_bad_requests_are_named():
    with pytest.raises(ValueError, match="'fc' matches the whole name"):
        cl.binarize(convnet(), rules={"fc": cl.Dense()})
    with pytest.raises(ValueError, match="no weight matrix"):
        cl.binarize(convnet(), rules={"1": cl.Binary()})
    with pytest.raises(ValueError, match="use compress"):
        cl.binarize(convnet(), rules={"0": cl.PQ()})
    with pytest.raises(ValueError, match=r"no Linear or Conv2d.*Conv1d has no"):
        cl.binarize(nn.Conv1d(3, 3, 3))
    with pytest.raises(ValueError, match="compressed already"):
        cl.binarize(cl.binarize(convnet()))
    with pytest.raises(ValueError, match="True or False"):
        cl.binarize(convnet(), activations="no")


def test_shared_grouped_and_customised_layers():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.Linear(4, 4)
    binary = cl.binarize(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), shared, shared, Doubled(4, 4)))
    assert list(binary_layers(binary)) == ["0", "1"]
    assert binary[1] is binary[2]
    assert "own behaviour" in layers(binary)["3"].note


class Functional(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.a, self.norm, self.b = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Linear(64, 2)
        self.between = between

    def forward(self, x):
        return self.b(self.between(self.norm(self.a(x))))


def overwriting(x):
    x.relu_()
    return x


@pytest.mark.parametrize(
    "between",
    [
        nn.ReLU(inplace=True),
        nn.ReLU6(),
        torch.sigmoid,
        lambda x: F.hardtanh(x, 0, 1),
        lambda x: F.relu(x).flatten(1) + 1,
        lambda x: x.tanh() + 1,
        overwriting,
        lambda x: x.relu() if x.sum() < 1e9 else x,
    ],
)
def test_signs_after_a_relu_are_not_all_plus_one(between):
    binary, inputs = cl.binarize(Functional(between), activations=True), torch.rand(256, 16)
    assert centring(binary) == {"a", "b"}
    labels = (inputs[:, :8].sum(1) > inputs[:, 8:].sum(1)).long()
    cl.fit(binary, (inputs, labels), epochs=30, lr=0.02)
    assert (cl.freeze(binary).eval()(inputs).argmax(1) == labels).float().mean() > 0.75
    assert "centres" in layers(binary)["b"].note


def test_inputs_that_have_both_signs_are_left_alone():
    for between in nn.Hardtanh(inplace=True), lambda x: F.hardtanh(x + x).view(-1, 64):
        assert centring(cl.binarize(Functional(between), activations=True)) == {"a"}
    for alone in nn.Linear(4, 4), nn.Sequential(nn.Conv2d(1, 1, 3), nn.Flatten()):
        assert not centring(cl.binarize(alone, activations=True))


def test_a_lone_layer_refuses_input_without_negative_values():
    layer, pixels = cl.binarize(nn.Linear(64, 4), activations=True), torch.rand(8, 64)
    for model in layer, cl.freeze(copy.deepcopy(layer)):
        with pytest.raises(ValueError, match=r"BinaryLinear.*no negative values.*centre"):
            model(pixels)
    layer.centre = True
    assert layer(pixels).std(0).all()


@needs_greenlet
def test_calibration_finds_input_without_negative_values():
    pixels = torch.rand(256, 64)
    small = cl.compress(nn.Linear(64, 4), pixels, method=cl.Binary(activations=True))
    assert small.centre
    assert small(pixels).std(0).all()


def test_a_single_input_is_not_centred():
    assert not centring(cl.binarize(mlp(1, 8, 1), activations=True)) & {"0"}


@pytest.mark.slow
def test_a_transformer_exports_and_decompresses_with_padding(tmp_path):
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    binary = cl.freeze(cl.binarize(nn.TransformerEncoder(block, 1), activations=True)).eval()
    inputs, padding = torch.randn(3, 5, 16), torch.arange(5).expand(3, 5) > 2
    with torch.no_grad():
        exported = torch.export.export(binary, (inputs,)).module()
        torch.testing.assert_close(exported(inputs), binary(inputs), rtol=1e-4, atol=1e-4)
        plain = cl.decompress(binary)
        outputs = (model(inputs, src_key_padding_mask=padding) for model in (plain, binary))
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="linear1' takes the signs"):
        cl.save(plain, tmp_path / "file")


def test_a_stochastic_scale_outgrows_its_start():
    layer, inputs = nn.Linear(16, 1, bias=False), torch.randn(256, 16)
    nn.init.normal_(layer.weight, std=1e-3)
    binary, target = cl.binarize(layer, stochastic=True), inputs.sum(1, keepdim=True) / 2
    cl.fit(binary, [(inputs, target)], epochs=200, lr=0.02, loss=F.mse_loss)
    assert cl.freeze(binary).scales.item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("activations", [False, True])
def test_a_transformer_computes_the_same_on_its_fused_path(activations):
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    binary, inputs = cl.binarize(block, activations=activations), torch.randn(3, 5, 16)
    expected = binary(inputs)
    expected.square().mean().backward()
    assert all(layer.latent.grad.any() for layer in binary_layers(binary).values())
    for model in binary, cl.freeze(copy.deepcopy(binary)), cl.decompress(binary):
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activations", [False, True])
def test_decompress_gives_torch_layers_with_the_same_outputs(activations):
    binary, inputs = cl.binarize(trained_convnet(), activations=activations), images(1)[0]
    for model in binary, cl.freeze(copy.deepcopy(binary)):
        plain = pickle.loads(pickle.dumps(cl.decompress(model)))
        assert [type(m) for m in plain] == [type(m) for m in convnet()]
        assert plain.state_dict().keys() == convnet().state_dict().keys()
        torch.testing.assert_close(plain(inputs), binary(inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(("optimizer", "lr"), [(torch.optim.SGD, 0.1), (torch.optim.Adam, 0.001)])
def test_trains_in_a_plain_loop_at_the_rates_of_a_dense_model(optimizer, lr, stochastic):
    inputs = torch.randn(256, 32)
    labels = (inputs @ torch.randn(32, 4)).argmax(1)
    model = cl.binarize(mlp(32, 128, 4), stochastic=stochastic)
    optimizer = optimizer(model.parameters(), lr)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    accuracy = (cl.freeze(model)(inputs).argmax(1) == labels).float().mean()
    assert accuracy > 0.85


def test_compress_without_data_is_binarize_and_freeze():
    model, inputs = trained_convnet(), images(1)[0]
    for method in cl.Binary(), cl.Binary(activations=True):
        small = cl.compress(model, method=method)
        assert all(layer.frozen for layer in binary_layers(small).values())
        binary = cl.binarize(model, activations=method.activations)
        torch.testing.assert_close(small(inputs), binary(inputs), rtol=1e-4, atol=1e-4)


@needs_greenlet
@pytest.mark.parametrize("activations", [False, True])
def test_calibration_chooses_better_signs(activations):
    model, (*batches, unseen) = mlp(64, 96, 32), correlated(64, 9)
    errors = [
        error(model, cl.compress(model, data, method=cl.Binary(activations)), unseen)
        for data in (None, batches)
    ]
    assert errors[1] < (0.9 if activations else 0.5) * errors[0]


@needs_greenlet
def test_a_binary_rule_beside_a_size(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 8, 3, groups=2), nn.Flatten(), *mlp(128, 256, 256, 8))
    batches = [torch.randn(64, 4, 6, 6) for _ in range(4)]
    request = {"size": "40KiB", "rules": {"0": cl.Binary(), "4": cl.Binary()}}
    small, planned = cl.compress(model, batches, **request), cl.plan(model, batches, **request)
    assert list(binary_layers(small)) == ["0", "4"]
    assert isinstance(small[2], CodebookLinear)
    assert [x.method for x in planned.layers] == [x.method for x in cl.report(small).layers]
    cl.save(small, tmp_path / "file")
    assert (tmp_path / "file").stat().st_size <= 40 << 10
    assert torch.equal(cl.load(tmp_path / "file", model)(batches[0]), small(batches[0]))
