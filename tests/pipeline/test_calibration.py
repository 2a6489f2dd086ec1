"""Models that calibration must follow without tracing them."""

import contextlib
import weakref
from collections import Counter

import pytest
import torch
from models import correlated, error, images, layers, mlp, needs_greenlet, trained_convnet
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import compresslib as cl
from compresslib.pipeline.layers import find_layers
from compresslib.pipeline.positions import InputRows, output_rows, pick_positions
from compresslib.quantize.moments import segment_width

pytestmark = needs_greenlet
METHOD = cl.PQ(4, 64)


class Pair(nn.Module):
    """Two layers, wired by a function."""

    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.wiring = nn.Linear(64, 64), nn.Linear(64, 64), wiring

    def forward(self, x):
        return self.wiring(self, x)


def same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_every_form_of_batch_gives_the_same_model():
    model, data = Pair(lambda m, x: m.b(m.a(x))), correlated(64)
    expected = cl.compress(model, data, method=METHOD)

    def reusing_one_buffer():
        buffer = torch.empty_like(data[0])
        for batch in data:
            yield buffer.copy_(batch)

    loader = DataLoader(TensorDataset(torch.cat(data), torch.zeros(1024)), 128)
    for batches in loader, reusing_one_buffer(), [{"x": batch} for batch in data]:
        same_state(cl.compress(model, batches, method=METHOD), expected)
    named = [("name", batch) for batch in data]
    same_state(cl.compress(model, named, method=METHOD, forward=lambda m, b: m(b[1])), expected)


def test_cost_is_linear_in_depth():
    calls = Counter()

    class Counted(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.first, self.rest = nn.Linear(32, 32), mlp(*[32] * depth)

        def forward(self, x):
            calls[len(self.rest)] += 1
            return self.rest(self.first(x))

    for depth in 2, 12:
        cl.compress(Counted(depth), correlated(32), ratio=4)
    assert len(calls) == 2
    assert len(set(calls.values())) == 1


def test_later_layers_make_up_for_earlier_ones():
    model, (unseen, *data) = mlp(64, 256, 64), correlated(64, 16)
    harsh = {"0": cl.PQ(16, 16)}
    alone = cl.compress(model, data, rules=harsh | {"2": cl.Dense()})
    repaired = cl.compress(model, data, rules=harsh | {"2": cl.PQ(1, 256)})
    assert error(model, repaired, unseen) < 0.9 * error(model, alone, unseen)


def test_memory_stays_under_the_cap_and_the_report_counts_the_samples():
    live, peaks = weakref.WeakSet(), []

    class Funnel(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow, self.last = (
                nn.Linear(32, 512),
                nn.Linear(512, 32),
                nn.Linear(32, 32),
            )

        def forward(self, x):
            x = self.wide(x)
            live.add(x.untyped_storage())
            peaks.append(sum(storage.nbytes() for storage in live))
            x = self.narrow(x)
            return self.last(x)

    small = cl.compress(Funnel(), correlated(32, 100), method=METHOD, memory="1500KB")
    report, found = cl.report(small), layers(small)
    assert max(peaks) < 1.2e6
    assert (report.samples, report.samples_offered) == (30 * 128, 100 * 128)
    assert found["narrow"].samples < 300 < found["last"].samples == report.samples
    assert "3840 samples, a seeded subset of 12800" in str(report)


def test_a_reused_layer_is_calibrated_on_every_call():
    def recurrent(m, x):
        state = torch.zeros_like(x)
        for _ in range(3):
            state = m.a(state) + x
        return m.b(state)

    model, (unseen, *data) = Pair(recurrent), correlated(64)
    small, blind = (cl.compress(model, d, method=METHOD) for d in (data, None))
    assert layers(small)["a"].samples == 7 * 128
    assert error(model, small, unseen) < 0.4 * error(model, blind, unseen)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.a(x) if x[0, 0] > 1 else m.b(x),
        lambda m, x: m.b(m.a(x)) if x[0, 0] > 1 else m.a(m.b(x)),
        lambda m, x: m.b(x[m.a(x)[:, 0] > 0]),
        lambda m, x: m.b(x[m.a(x)[:, 0].argsort()]),
        lambda m, x: m.b(input=m.a(x).relu_()).argmax(1),
        lambda m, x: {"parts": [m.a(x).sum(1), (m.b(x), None)]},
        lambda m, x: m.b(m.a(x).sigmoid().mul_(2) + x),
        lambda m, x: m.b(torch.from_numpy(m.a(x).numpy())),
    ],
    ids=[
        "either",
        "both orders",
        "routed",
        "sorted",
        "no gradient",
        "nested",
        "no backward",
        "numpy",
    ],
)
@pytest.mark.filterwarnings("ignore:the model has no backward pass")
def test_control_flow(wiring):
    model, data = Pair(wiring), correlated(64, 24)
    small = cl.compress(model, data, ratio=4)
    for name in "a", "b":
        assert layers(small)[name].samples > 0
        assert error(getattr(model, name), getattr(small, name), data[0]) < 0.3


@pytest.mark.filterwarnings("ignore:the model has no backward pass")
def test_with_blocks_and_state_on_self_stay_with_their_own_batch():
    def wiring(m, x):
        m.kept = x
        assert not torch.is_autocast_enabled("cpu")
        assert not torch.is_inference_mode_enabled()
        with torch.autocast("cpu", torch.float16):
            hidden = m.a(x)
            assert hidden.dtype == torch.float16
        with torch.inference_mode():
            output = m.b(hidden.float())
            assert output.dtype == torch.float32
            assert output.is_inference()
        assert m.kept is x
        return output.clone()

    model, data = Pair(wiring), correlated(64)
    assert error(model, cl.compress(model, data, ratio=4), data[0]) < 0.1
    assert torch.is_grad_enabled()


def test_an_error_that_torch_raises_and_the_model_catches_does_not_crash_a_paused_pass():
    class Trying(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
                with contextlib.suppress(RuntimeError):
                    x.view(7, 7, 7)
            return x

    small = cl.compress(Trying(*mlp(32, 64, 64, 32)), correlated(32), method=cl.PQ(2, 16))
    assert {layer.samples for layer in layers(small).values()} == {1024}


def test_a_model_that_changes_its_input_leaves_the_data_alone():
    data = correlated(64)
    before = torch.stack(data)
    cl.compress(Pair(lambda m, x: m.b(m.a(x.mul_(2)))), data, ratio=4)
    assert torch.equal(torch.stack(data), before)


def test_a_model_that_views_its_feature_maps():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(3, 8, 3), nn.Linear(512, 16)

        def forward(self, x):
            return self.linear(self.conv(x).view(len(x), -1))

    model, data = Viewing(), images()
    assert error(model, cl.compress(model, data, ratio=4), data[0]) < 0.1


def test_a_transformer_layer_whose_parent_reads_weights():
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    data = [torch.randn(16, 12, 64) for _ in range(4)]
    small = cl.compress(model, data, method=cl.PQ(1, 64))
    assert layers(small)["linear1"].samples == layers(small)["self_attn.out_proj"].samples == 64
    assert error(model, small, data[0]) < 0.03


@pytest.mark.parametrize("also_skips", [False, True])
def test_the_mean_error_goes_to_a_batch_norm_only_if_nothing_else_sees_it(also_skips):
    def wiring(m, x):
        hidden = m.a(x)
        return m.b(hidden) + hidden if also_skips else m.b(hidden)

    model, data = Pair(wiring).eval(), [batch + 20 for batch in correlated(64)]
    model.a, model.b = nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64).eval()
    small = cl.compress(model, data, method=METHOD)
    assert torch.equal(small.b.running_mean, model.b.running_mean) == also_skips
    assert (small(data[0]) - model(data[0])).mean(0).abs().max() < (2 if also_skips else 0.02)


def test_a_batch_norm_that_float16_would_harm_is_left_alone():
    model = trained_convnet()
    model[1].running_var *= 1e7
    small = cl.compress(model, images(), ratio=5)
    assert torch.equal(small[1].running_var, model[1].running_var)
    assert torch.equal(small[4].running_var, model[4].running_var.half().float())


def test_very_wide_layers_are_calibrated_in_segments():
    linear, (unseen, *data) = nn.Linear(1501, 32), correlated(1501)
    assert segment_width(1501, METHOD.block, 40 << 20) < 1501 / 2
    small, blind = (cl.compress(linear, d, method=METHOD, memory=40 << 20) for d in (data, None))
    assert error(linear, small, unseen) < 0.5 * error(linear, blind, unseen)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 1), "padding": (1, 2)},
        {"padding": "same", "dilation": (3, 1)},
        {"padding": 1, "padding_mode": "reflect", "dilation": 2},
        {"padding": "same", "padding_mode": "circular"},
    ],
)
@pytest.mark.parametrize("shape", [(2, 3, 9, 8), (3, 9, 8)])
def test_input_rows_are_what_the_convolution_multiplies(options, shape):
    conv, inputs = nn.Conv2d(3, 5, (2, 3), bias=False, **options), torch.randn(shape)
    check_input_rows(conv, inputs)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 6, 3, 2, 1, groups=2, bias=False),
        nn.Conv3d(4, 5, (1, 2, 3), padding=1, bias=False),
        nn.ConvTranspose1d(4, 6, 3, 3, 4, 2, bias=False),
        nn.ConvTranspose2d(4, 6, (2, 3), (2, 1), (0, 1), groups=2, dilation=(1, 2), bias=False),
    ],
    ids=str,
)
def test_input_rows_of_other_convolutions(layer):
    check_input_rows(layer, torch.randn(2, 4, *[6, 5, 4][: len(layer.kernel_size)]))


def check_input_rows(conv, inputs):
    rows, (layer,) = InputRows(conv, inputs), find_layers(conv)
    positions = pick_positions(rows.grid, None, 1000, torch.Generator())
    products = rows.at(positions) @ torch.block_diag(*layer.matrix().chunk(conv.groups)).T
    torch.testing.assert_close(products, output_rows(conv, conv(inputs))[positions])


def test_a_layer_whose_type_the_model_tests_stays_dense():
    model = Pair(lambda m, x: m.b(m.a(x).relu() if isinstance(m.a, nn.Linear) else m.a(x)))
    data = correlated(64)
    small = cl.compress(model, data)
    assert layers(small)["a"].note == "the model depends on its type"
    assert isinstance(small.b, cl.nn.CodebookLinear)
    assert error(model, small, data[0]) < 0.05


def test_a_weight_that_is_also_read_directly_is_kept_close_everywhere():
    model, data = Pair(lambda m, x: m.b(m.a(x)).relu() @ m.a.weight), correlated(64)
    small = cl.compress(model, data)
    assert error(model, small, data[0]) < 0.05
    assert layers(small)["a"].samples == 0


def test_a_model_that_changes_its_own_weights_or_draws_noise():
    model = nn.Sequential(
        nn.Embedding(100, 64, max_norm=1), Pair(lambda m, x: m.b(m.a(x) + torch.randn_like(x)))
    )
    tokens, before = torch.randint(100, (256,)), model[0].weight.clone()
    state = torch.get_rng_state()
    first = cl.compress(model, tokens)
    assert torch.equal(model[0].weight, before)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    same_state(first, cl.compress(model, tokens))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_padded_sequences_sparse_inputs_and_compiled_models():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    padded = {
        "src": torch.randn(20, 9, 32),
        "src_key_padding_mask": (torch.arange(9) > 5).repeat(20, 1),
    }
    assert cl.report(cl.compress(encoder, padded)).samples == 20
    assert torch.backends.mha.get_fastpath_enabled()

    graph = torch.randn(200, 64), torch.eye(200).to_sparse()
    small = cl.compress(nn.Linear(64, 64), [graph], forward=lambda m, b: b[1] @ m(b[0]))
    assert cl.report(small).samples == 200

    compiled = torch.compile(mlp(64, 64, 64), backend="eager")
    small = cl.compress(compiled, (graph[0], torch.zeros(200, dtype=torch.int64)))
    assert error(compiled, small, graph[0]) < 0.05


@pytest.mark.parametrize("rows", [1, 8, 40])
def test_the_gentle_default_is_gentle_on_few_samples(rows):
    model = mlp(256, 256, 256)
    small = cl.compress(model, torch.randn(rows, 256))
    assert error(model, small, torch.randn(500, 256)) < 0.04
    assert "its weights" in layers(small)["0"].note
