import copy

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

import compresslib as cl
from compresslib.pipeline.sizes import parse_size

pytestmark = needs_greenlet


def saved(model, folder):
    cl.save(model, folder / "model.safetensors")
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("size", [4500, "6KiB", "12 kb", 1e6])
def test_the_file_fits_and_the_report_gives_its_size(size, tmp_path):
    small = cl.compress(trained_convnet(), images(), size=size)
    assert len(saved(small, tmp_path)) == cl.report(small).file_bytes <= parse_size(size)


def test_a_ratio_is_met_closely_and_more_bytes_lose_less():
    model, data = mlp(64, 256, 256, 32), correlated(64)
    errors = []
    for ratio in 28, 14, 6:
        small = cl.compress(model, data[1:], ratio=ratio)
        assert ratio <= cl.report(small).ratio < 1.1 * ratio
        errors.append(error(model, small, data[0]))
    assert errors[0] > 1.5 * errors[1] > 3 * errors[2]


def test_calibration_beats_clustering_the_weights(device):
    model = mlp(64, 128, 128, 32).to(device)
    unseen, *data = correlated(64)
    calibrated, blind = (cl.compress(model, d, method=cl.PQ(8, 64)) for d in (data, None))
    assert {tensor.device.type for tensor in calibrated.state_dict().values()} == {device}
    assert error(model, calibrated, unseen.to(device)) < 0.4 * error(
        model, blind, unseen.to(device)
    )


def test_the_main_job_on_each_device(device, tmp_path):
    model, (unseen, *data) = trained_convnet().to(device), images()
    small = cl.compress(model, data, ratio=7)
    saved(small, tmp_path)
    loaded = cl.load(tmp_path / "model.safetensors", convnet().to(device))
    assert torch.equal(loaded(unseen.to(device)), small(unseen.to(device)))
    assert cl.compare(model, loaded, [(unseen, unseen.mean((2, 3)).argmax(1))]).kl < 0.01


def test_the_same_seed_gives_the_same_file(device, tmp_path):
    model, data = trained_convnet().to(device), images()
    state = torch.get_rng_state()
    files = [saved(cl.compress(model, data, ratio=7, seed=seed), tmp_path) for seed in (1, 1, 2)]
    assert files[0] == files[1] != files[2]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("output_scale", [1e-3, 1, 100])
def test_with_no_target_it_loses_next_to_nothing(calibrated, output_scale):
    model, data = mlp(64, 256, 256, 32), correlated(64)
    model[-1].weight.data *= output_scale
    small = cl.compress(model, data[1:] if calibrated else None)
    assert error(model, small, data[0]) < 0.05
    assert cl.report(small).ratio > 3


def test_bits_go_to_the_layer_that_matters(device):
    class Lopsided(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(128, 128), nn.Linear(128, 128)

        def forward(self, x):
            return self.loud(x) + 0.05 * self.quiet(x)

    found = layers(cl.compress(Lopsided().to(device), torch.randn(1000, 128), ratio=10))
    assert found["loud"].file_bytes > 2.5 * found["quiet"].file_bytes


def test_plan_foretells_compress():
    model, data = trained_convnet(), images()
    planned, actual = cl.plan(model, data, ratio=7), cl.report(cl.compress(model, data, ratio=7))
    assert [(row.method, row.uncoded_bytes) for row in planned.layers] == [
        (row.method, row.uncoded_bytes) for row in actual.layers
    ]
    assert planned.file_bytes == pytest.approx(actual.file_bytes, 0.02)


def test_the_source_is_untouched_and_its_modes_carry_over():
    model, data = trained_convnet().train(), images()
    model[1].eval()
    model[3].requires_grad_(False)
    before = snapshot(model)
    small = cl.compress(model, data, ratio=7)
    assert [m.training for m in small.modules()] == [m.training for m in model.modules()]
    assert not small[3].codebook.requires_grad
    assert small[8].codebook.requires_grad
    assert small[3].bias is None
    for tensor in small.state_dict().values():
        tensor.zero_()
    assert snapshot(model) == before


@pytest.mark.parametrize("fails_at", [1, 8, 14])
def test_the_source_is_untouched_after_an_exception(fails_at):
    model, calls = trained_convnet().train(), []
    before = snapshot(model)

    def forward(model, batch):
        calls.append(1)
        if len(calls) >= fails_at:
            raise KeyError("mine")
        return model(batch)

    with pytest.raises(KeyError, match="mine"):
        cl.compress(model, images(), ratio=7, forward=forward)
    assert snapshot(model) == before
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    model, data = mlp(64, 128, 32).to(dtype), [batch.to(dtype) for batch in correlated(64)]
    small = cl.compress(model, data[1:], ratio=6)
    assert {p.dtype for p in small.parameters()} == {dtype}
    assert error(model, small, data[0]) < 0.1


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_change_nothing(mode, tmp_path):
    model, data = mlp(64, 128, 32), correlated(64)
    with mode():
        inside = cl.compress(model, [batch.clone() for batch in data], ratio=8)
    assert saved(inside, tmp_path) == saved(cl.compress(model, data, ratio=8), tmp_path)


def test_an_unreachable_size_gives_the_smallest_at_once(tmp_path):
    model, data = mlp(64, 256, 32), correlated(64)
    unread = iter(data)
    with pytest.raises(ValueError, match="smallest size") as refusal:
        cl.compress(model, unread, size=1000)
    assert len(list(unread)) == len(data)
    smallest = int(str(refusal.value).split("(")[1].split()[0])
    assert len(saved(cl.compress(model, data, size=smallest), tmp_path)) <= smallest


def test_without_data_a_harsh_size_is_refused():
    model = mlp(256, 256, 256)
    with pytest.raises(ValueError, match="no calibration data"):
        cl.compress(model, ratio=16)
    assert cl.report(cl.compress(model, ratio=7)).ratio >= 7
    with pytest.raises(ValueError, match="no calibration data"):  # errors add up with depth
        cl.compress(mlp(*[128] * 40), ratio=7.2)


def test_a_refusal_names_the_layer_that_is_in_the_way():
    model = nn.Sequential(nn.EmbeddingBag(5000, 64), nn.Linear(64, 64))
    with pytest.raises(ValueError, match=r"largest is '0' \(EmbeddingBag has no compressed form"):
        cl.compress(model, ratio=3)
    assert layers(cl.compress(model, ratio=1.9))["0"].method == "dense float16"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": "1MiB", "ratio": 4}, "not size and ratio"),
        ({"size": "1MiB", "method": cl.PQ()}, "not size and method"),
        ({"size": "1,5MiB"}, "'1,5MiB'"),
        ({"size": "3 parsecs"}, "unit"),
        ({"size": -5}, "positive"),
        ({"ratio": 0.1}, "at least 1"),
        ({"method": "pq"}, "must be a method"),
        ({"batches": []}, "empty"),
        ({"batches": ["text"]}, "forward="),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cl.compress(mlp(8, 8), **arguments)


def test_models_with_nothing_to_do_are_refused():
    with pytest.raises(ValueError, match="no Linear, convolution or embedding"):
        cl.compress(nn.LayerNorm(4))
    with pytest.raises(ValueError, match="compressed already"):
        cl.compress(cl.nn.CodebookLinear(8, 8))
    with pytest.raises(ValueError, match="meta device"):
        cl.compress(nn.Linear(8, 8, device="meta"))


def test_units():
    assert [parse_size(text) for text in ("1.54MiB", "1.5 MB", "2kib", "77")] == [
        1614807,
        1500000,
        2048,
        77,
    ]


def attention_like():
    names = "kv_proj", "qkv_proj", "out[0]"
    return nn.ModuleDict({name: nn.Linear(64, 64) for name in names})


def test_rules_match_whole_names_and_the_most_specific_wins():
    model = attention_like()
    rules = {nn.Linear: cl.PQ(2, 16), "*_proj": cl.PQ(8, 4), "kv_proj": cl.Dense()}
    small = cl.compress(model, method=cl.PQ(), rules=rules)
    assert [row.method for row in layers(small).values()] == ["dense", "PQ(8, 4)", "PQ(2, 16)"]
    assert torch.equal(small.kv_proj.weight, model.kv_proj.weight)
    small = cl.compress(model, ratio=3, rules={"out[0]": cl.Dense(torch.float16)})
    assert layers(small)["out[0]"].method == "dense float16"
    assert "out[0]" in str(cl.report(small))


def test_a_rule_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'kv_porj'.*did you mean 'kv_proj'"):
        cl.compress(attention_like(), rules={"kv_porj": cl.Dense()})
    with pytest.raises(ValueError, match=r"did you mean '\*\.kv_proj'"):
        cl.compress(nn.Sequential(attention_like()), rules={"kv_proj": cl.Dense()})
    with pytest.raises(ValueError, match="no weight matrix"):
        cl.compress(trained_convnet(), rules={"1": cl.PQ()})


def test_what_cannot_be_swapped_stays_dense_by_name():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("plain", "hooked", "tied")})
    model.update(
        {"custom": Doubled(64, 64), "words": nn.EmbeddingBag(64, 64), "again": model.plain}
    )
    model.hooked.register_forward_hook(lambda *_: None)
    model.tied.weight = model.words.weight
    model.plain.label = "kept"
    small = cl.compress(model, method=cl.PQ(4, 16))
    assert {name: row.note for name, row in layers(small).items()} == {
        "plain": "shared with again",
        "hooked": "has hooks",
        "tied": "shares its weight with words: EmbeddingBag has no compressed form",
        "custom": "Doubled has its own behaviour",
    }
    assert small.again is small.plain
    assert small.tied.weight is small.words.weight
    assert small.plain.label == cl.decompress(small).plain.label == "kept"


def test_decompress_and_freeze(tmp_path):
    model, data = trained_convnet(), images()
    small = cl.compress(model, data, ratio=7)
    plain = cl.decompress(small)
    assert [type(m) for m in plain] == [type(m) for m in model]
    torch.testing.assert_close(plain(data[0]), small(data[0]), rtol=1e-3, atol=1e-3)
    with small[8].register_forward_hook(lambda *call: call[2] * 0):
        assert not cl.decompress(small)(data[0]).any()

    size, trained = len(saved(small, tmp_path)), copy.deepcopy(small).train()
    trained(data[0]).square().mean().backward()
    torch.optim.SGD(trained.parameters(), 0.01).step()
    assert not torch.equal(trained[3].codebook, small[3].codebook)
    assert len(saved(trained, tmp_path)) > size
    assert len(saved(cl.freeze(trained).eval(), tmp_path)) == size


def test_progress_rises_to_one():
    fractions = []
    cl.compress(mlp(64, 64, 64), correlated(64), ratio=6, progress=lambda _, f: fractions.append(f))
    assert fractions == sorted(fractions)
    assert fractions[0] < 0.5 < fractions[-1] == 1
