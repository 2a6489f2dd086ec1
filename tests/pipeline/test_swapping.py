"""What `compress` makes of attention, ties, subclasses and the less common layers."""

import copy

import pytest
import torch
from models import correlated, error, layers, needs_greenlet, snapshot
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import compresslib as cl
from compresslib.nn.gpt2 import Conv1D
from compresslib.storage.dense_export import export_dense
from compresslib.train.loop import Loop

pytestmark = needs_greenlet
METHOD = cl.PQ(2, 64)


def reloaded(small, build, folder):
    """Through a file, whose dense export must fit the architecture too."""
    cl.save(small, file := folder / "small.safetensors")
    export_dense(file, folder / "dense.safetensors")
    assert_close(load_file(folder / "dense.safetensors"), cl.decompress(small).state_dict())
    build().load_state_dict(cl.decompress(small).state_dict())
    with torch.device("meta"):
        skeleton = build()
    return cl.load(file, skeleton)


class CrossAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 4, kdim=width, vdim=width, batch_first=True)
        self.again = self.attention

    def forward(self, x):
        memory = x.flip(1)[..., : self.attention.kdim] * 2
        return self.again(x, memory, memory)[0]


@pytest.mark.parametrize("width", [32, 24])
def test_attention_has_all_four_projections_compressed(width, tmp_path):
    model, data = CrossAttention(width).eval(), [x.view(-1, 8, 32) for x in correlated(32)]
    before, small = snapshot(model), cl.compress(model, data, method=METHOD)
    assert snapshot(model) == before
    found = layers(small)
    assert {(layer.method, layer.samples) for layer in found.values()} == {(str(METHOD), 128)}
    assert len(found) == 4
    assert isinstance(small.again, nn.MultiheadAttention)
    assert error(model, small, data[0]) < 0.2
    assert_close(cl.decompress(small)(data[0]), small(data[0]), rtol=1e-3, atol=1e-3)
    loaded = reloaded(small, lambda: CrossAttention(width), tmp_path)
    assert torch.equal(loaded(data[0]), small(data[0]))


def test_a_skeleton_keeps_its_attention_after_an_error(tmp_path):
    cl.save(cl.compress(CrossAttention(32), method=METHOD), file := tmp_path / "small.safetensors")
    before = snapshot(skeleton := CrossAttention(24))
    with pytest.raises(ValueError, match=r"does not fit.*k_proj"):
        cl.load(file, skeleton)
    assert snapshot(skeleton) == before


@pytest.mark.parametrize("key", ["attention", nn.MultiheadAttention])
def test_a_rule_for_attention_covers_its_input_projections(key):
    found = layers(cl.compress(CrossAttention(32), method=METHOD, rules={key: cl.Shared(4)}))
    assert [layer.method for layer in found.values()] == ["Shared(4)"] * 3 + [str(METHOD)]


class Indirect(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.attention, self.head = nn.MultiheadAttention(32, 4), nn.Linear(32, 32)
        self.calls = [self.attention, self.head]
        if how == "bound":
            self.calls = [layer.forward for layer in self.calls]
        else:
            self.attention.compile(backend="eager"), self.head.compile(backend="eager")

    def forward(self, x):
        return self.calls[1](self.calls[0](x, x, x)[0])


@pytest.mark.parametrize("how", ["bound", "compiled"])
def test_no_call_is_left_with_a_layer_that_was_swapped_out(how, tmp_path):
    small, inputs = cl.compress(Indirect(how), method=METHOD), torch.randn(5, 2, 32)
    cl.save(small, file := tmp_path / "small.safetensors")
    plain = Indirect("bound")
    plain.load_state_dict(cl.decompress(small).state_dict())
    for model in small, cl.load(file, Indirect(how)), cl.decompress(small):
        assert_close(model(inputs), plain(inputs), rtol=1e-3, atol=1e-3)


def test_a_skeletons_attention_keeps_its_hooks_and_cannot_be_compiled_by_itself(tmp_path):
    cl.save(cl.compress(Indirect("bound"), method=METHOD), file := tmp_path / "small.safetensors")
    skeleton = Indirect("bound")
    with skeleton.attention.register_forward_hook(print):
        assert cl.load(file, skeleton).attention._forward_hooks
    assert not skeleton.attention._forward_hooks
    skeleton = Indirect("bound")
    skeleton.attention = torch.compile(skeleton.attention, backend="eager")
    with pytest.raises(ValueError, match="compiled by itself"):
        cl.load(file, skeleton)


def test_attention_with_a_hook_stays_packed():
    model = CrossAttention(32)
    model.attention.register_forward_hook(lambda module, inputs, output: output)
    assert "has hooks" in layers(cl.compress(model, method=METHOD))["attention"].note


def test_an_encoder_gives_the_same_in_eval_mode_as_in_training(tmp_path):
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True), 2)

    padding = torch.arange(8) >= torch.randint(1, 9, (16, 1))
    data = [{"src": x.view(16, 8, 32), "src_key_padding_mask": padding} for x in correlated(32)]
    small = cl.compress(build().eval(), data, method=METHOD)
    assert {layer.samples for layer in layers(small).values()} == {128}
    expected = copy.deepcopy(small).train()(**data[0])
    with torch.no_grad():
        for model in small, reloaded(small, build, tmp_path), cl.decompress(small):
            assert_close(model(**data[0]), expected, rtol=1e-3, atol=1e-3)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(300, 16), nn.Linear(16, 16)
        self.head = nn.Linear(16, 300)
        self.head.weight, self.bias = self.embedding.weight, self.head.bias

    def forward(self, tokens):
        return self.head(self.mix(self.embedding(tokens)).tanh())


@pytest.mark.parametrize(
    "target", [{"method": METHOD}, {"ratio": 3}, {"recipe": "bit-goes-down-small"}]
)
def test_an_embedding_tied_to_the_head_has_one_codebook(target, device, tmp_path):
    model, data = Tied().to(device), [torch.randint(300, (8, 20), device=device) for _ in range(4)]
    small = cl.compress(model, data, **target)
    assert list(layers(small)) == ["embedding", "mix"]
    assert "shared with head" in layers(small)["embedding"].note
    assert cl.report(small).float32_bytes == sum(p.nbytes for p in model.parameters())
    cl.distill(small, model, data, progress=False)
    expected, loaded = small.cpu()(data[0].cpu()), reloaded(small, Tied, tmp_path)
    assert torch.equal(loaded(data[0].cpu()), expected)
    for each in loaded, copy.deepcopy(loaded).to(device, torch.float64):
        assert each.head.codes is each.embedding.codes
        assert each.head.codebook is each.embedding.codebook
        assert each.head.bias is each.bias
    plain = cl.decompress(loaded)
    assert plain.head.weight is plain.embedding.weight
    assert plain.head.bias is plain.bias


def test_a_recipe_tunes_a_tied_codebook_once_and_in_both_of_its_places(monkeypatch):
    tuned, run = [], Loop.run

    def watched(loop, feed):
        codebooks = loop._optimizer.param_groups[0]["params"]
        tuned.append((len(codebooks), type(loop._model.head)))
        return run(loop, feed)

    monkeypatch.setattr(Loop, "run", watched)
    cl.compress(Tied(), [torch.randint(300, (8, 20))], recipe=cl.BitGoesDown(em_steps=2))
    assert tuned[0] == (1, cl.nn.CodebookLinear)
    assert tuned[-1] == (2, cl.nn.CodebookLinear)


@pytest.mark.parametrize("target", [{"method": METHOD}, {"recipe": cl.BitGoesDown(em_steps=2)}])
def test_the_padding_of_an_embedding_stays_zero(target):
    small = cl.compress(nn.Embedding(300, 16, 7), [torch.randint(300, (8, 20))], **target)
    assert not small(torch.tensor(7)).any()


def test_rules_for_tied_layers():
    small = cl.compress(Tied(), method=METHOD, rules={"head": cl.Dense()})
    assert type(small.embedding) is nn.Embedding
    assert small.head.weight is small.embedding.weight
    assert type(cl.compress(Tied(), rules={"head": METHOD}).embedding) is cl.nn.CodebookEmbedding
    with pytest.raises(ValueError, match=r"'embedding' and .* 'head', which share one weight"):
        cl.compress(Tied(), rules={"head": METHOD, "embedding": cl.Shared(4)})


def test_a_tie_to_a_layer_that_cannot_be_swapped_is_named():
    model = Tied()
    model.head.register_forward_hook(lambda *_: None)
    note = layers(cl.compress(model, method=cl.Shared(2)))["embedding"].note
    assert "shares its weight with head: has hooks" in note


@pytest.mark.parametrize("outputs", [32, 48])
def test_gpt2s_layer_is_converted_the_right_way_round(outputs, tmp_path):
    layer, data = Conv1D(outputs, 32), correlated(32)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    small = cl.compress(layer, data, method=METHOD)
    assert small.weight.shape == (32, outputs)
    assert small.weight.is_contiguous()
    assert error(layer, small, data[0]) < 0.1
    assert torch.equal(
        reloaded(small, lambda: Conv1D(outputs, 32), tmp_path)(data[0]), small(data[0])
    )


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv1d(16, 48, 3, padding="same", padding_mode="replicate"), (40,)),
        (lambda: nn.Conv3d(16, 24, (1, 2, 2), stride=(2, 1, 1)), (3, 4, 4)),
        (lambda: nn.ConvTranspose1d(16, 48, 4, 2, 1, 1), (20,)),
        (lambda: nn.ConvTranspose2d(16, 48, (2, 3), (1, 2), groups=2, dilation=2), (6, 6)),
        (lambda: nn.Conv2d(16, 64, 3, groups=4), (8, 8)),
        (lambda: nn.Conv2d(16, 64, 5, groups=16), (8, 8)),
    ],
)
def test_calibration_helps_every_kind_of_convolution(build, shape, device, tmp_path):
    layer = build().to(device)
    # Neighbouring channels and positions are alike.
    data = torch.randn(64, 16, *shape, device=device).cumsum(1).cumsum(-1).split(16)
    small, blind = (cl.compress(layer, batches, method=METHOD) for batches in (data, None))
    assert error(layer, small, data[0]) < 0.7 * error(layer, blind, data[0])
    assert small.weight.is_contiguous()
    assert cl.plan(layer, data, ratio=2).layers[0].error < 0.05
    inputs = data[0].cpu()
    assert torch.equal(reloaded(small.cpu(), build, tmp_path)(inputs), small(inputs))


class Plain(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class InTraining(nn.Linear):
    def forward(self, x):
        return super().forward(x + 1 if self.training else x)


class Remembering(nn.Linear):
    def forward(self, x):
        self.last = x
        return super().forward(x)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.mT if x.dim() == 5 else x)


class TypeTesting(nn.Linear):
    def forward(self, x):
        return super().forward(x.relu() if isinstance(x, torch.Tensor) else x)


class UnderAutocast(nn.Linear):
    def forward(self, x):
        return super().forward(x).float() if torch.is_autocast_enabled() else super().forward(x)


@pytest.mark.parametrize(
    "kind", [Doubled, InTraining, Remembering, Branching, TypeTesting, UnderAutocast]
)
def test_a_subclass_is_swapped_only_if_its_forward_does_nothing_new(kind, tmp_path):
    def build():
        return nn.Sequential(Plain(64, 64), kind(64, 64)).eval()

    small = cl.compress(build(), method=METHOD)
    assert [type(layer) for layer in small] == [cl.nn.CodebookLinear, kind]
    assert layers(small)["1"].note == f"{kind.__name__} has its own behaviour"
    inputs = torch.randn(2, 64)
    assert torch.equal(reloaded(small, build, tmp_path)(inputs), small(inputs))


def test_looking_at_a_subclass_leaves_its_buffers_alone():
    class Observed(nn.Linear):
        def forward(self, x):
            if self.training:
                self.peak.mul_(0.9).add_(0.1 * x.max())
            return super().forward(x)

    model = nn.Sequential(Observed(64, 64), nn.Linear(64, 64)).eval()
    model[0].register_buffer("peak", torch.ones(()))
    assert cl.compress(model, method=METHOD)[0].peak == model[0].peak == 1


def test_a_parametrization_is_named_as_the_reason():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8))
    found = layers(cl.compress(model, method=METHOD))
    assert found["0.parametrizations.weight"].note == "is behind a parametrization"


def test_a_hook_on_the_weight_keeps_a_layer_dense():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[0].weight.register_hook(torch.zeros_like)
    assert layers(cl.compress(model, method=METHOD))["0"].note == "has hooks"


def test_layers_without_a_binary_form_stay_dense_by_name():
    found = layers(cl.binarize(nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8))))
    assert found["0"].note == "Embedding has no binary form"
