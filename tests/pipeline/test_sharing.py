import copy

import pytest
import torch
from models import convnet, correlated, error, images, layers, mlp, needs_greenlet, trained_convnet
from torch import nn

import compresslib as cl
from compresslib.pipeline.codes import coded_bytes, quantize_layer
from compresslib.pipeline.layers import find_layers
from compresslib.quantize.objective import Objective

pytestmark = needs_greenlet


def bell_shaped(model):
    """Trained weights are, and their codes shrink. torch's initial ones are uniform."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return model


def pruned(model, share=0.9):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            weight = layer.weight.data
            weight[weight.abs() <= weight.abs().quantile(share)] = 0
    return model


# The root mean square errors of the best quantizers of a Gaussian, from Max (1960).
@pytest.mark.parametrize(("bits", "best"), [(1, 0.603), (2, 0.343), (4, 0.0975), (8, 0.0065)])
def test_the_table_is_as_good_as_can_be(bits, best, device):
    linear = bell_shaped(nn.Linear(512, 128)).to(device)
    small = cl.compress(linear, method=cl.Shared(bits))
    assert small.codebook.shape == (1 << bits, 1)
    assert (small.weight - linear.weight).norm() < 1.03 * best * linear.weight.norm()
    assert layers(small)[""].method == f"Shared({bits})"


@pytest.mark.parametrize("bits", [0, 9, 4.0, True])
def test_bits_out_of_range(bits):
    with pytest.raises(ValueError, match="1 to 8"):
        cl.Shared(bits)


def test_without_data_errors_cancel_on_smooth_inputs():
    conv = bell_shaped(nn.Conv2d(32, 32, 3, bias=False))
    smooth = nn.functional.interpolate(torch.randn(8, 32, 4, 4), 16, mode="bilinear").relu()
    assert error(conv, cl.compress(conv, method=cl.Shared(4)), smooth) < 0.06


@pytest.mark.parametrize("share", [0, 0.5, 0.9])
def test_calibration_helps(share, device):
    model = pruned(bell_shaped(mlp(64, 128, 32)), share).to(device)
    unseen, *data = (batch.to(device) for batch in correlated(64))
    calibrated, blind = (cl.compress(model, d, method=cl.Shared(3)) for d in (data, None))
    assert error(model, calibrated, unseen) < 0.7 * error(model, blind, unseen)


@pytest.mark.parametrize("data", [None, torch.randn(100, 64)])
@pytest.mark.parametrize(("bits", "distinct"), [(1, 2), (3, 5), (3, 8), (8, 256)])
def test_few_distinct_values_are_kept_exactly(bits, distinct, data, tmp_path):
    linear = nn.Linear(64, 64)
    linear.weight.data = torch.randn(distinct)[torch.randint(distinct, (64, 64))]
    cl.save(cl.compress(linear, data, method=cl.Shared(bits)), tmp_path / "file")
    loaded = cl.load(tmp_path / "file", nn.Linear(64, 64))
    assert isinstance(loaded, cl.nn.CodebookLinear)
    assert torch.equal(loaded.weight, linear.weight)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 5])
def test_pruned_weights_stay_zero(bits, calibrated):
    model = pruned(trained_convnet())
    model[3].weight.data[7] = 0
    small = cl.compress(model, images() if calibrated else None, method=cl.Shared(bits))
    for place in 0, 3, 8:
        assert not small[place].weight[model[place].weight == 0].any()
        assert small[place].weight.count_nonzero() > 0.25 * model[place].weight.count_nonzero()


class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn_like(parameter)


@pytest.mark.parametrize("few_values", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Rprop, Noisy])
def test_zeros_survive_training_copying_and_saving(kind, few_values, device, tmp_path):
    model = pruned(trained_convnet()).to(device)
    for place in (3, 8) if few_values else ():
        model[place].weight.data.sign_()
    small, inputs = cl.compress(model, method=cl.Shared(3)), images(1)[0].to(device)

    def train(student):
        before = student[3].weight.detach()
        decay = {} if kind is torch.optim.Rprop else {"weight_decay": 0.1}
        optimizer = kind(student.parameters(), 0.01, **decay)
        for _ in range(2):
            optimizer.zero_grad()
            student(inputs).square().mean().backward()
            optimizer.step()
        assert not torch.equal(student[3].weight, before)
        for place in 3, 8:
            assert not student[place].weight[model[place].weight == 0].any()
        torch.testing.assert_close(
            student(inputs), cl.decompress(student)(inputs), rtol=1e-2, atol=1e-2
        )
        return student

    cl.save(small := train(copy.deepcopy(small)), tmp_path / "file")
    loaded = cl.load(tmp_path / "file", convnet().to(device))
    assert torch.equal(loaded(inputs), small(inputs))
    train(loaded)
    cl.distill(loaded, model, images(2), epochs=1)
    assert not loaded[3].weight[model[3].weight == 0].any()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("shares", [(0, 0.9), (0.9, 0)])
def test_a_state_dict_carries_its_pruning_or_its_lack_of_it(shares, strict, assign, tmp_path):
    first, second = (
        cl.compress(
            pruned(nn.Linear(64, 64), share) if share else nn.Linear(64, 64), method=cl.Shared(4)
        )
        for share in shares
    )
    torch.save(dict(first.state_dict()), tmp_path / "state")
    second.load_state_dict(torch.load(tmp_path / "state", weights_only=True), strict, assign)
    inputs = torch.randn(3, 64)
    assert second.pruned == first.pruned == bool(shares[0])
    assert torch.equal(second(inputs), first(inputs))


def test_a_stray_zero_is_kept_unless_it_costs_much_of_the_table():
    linear = bell_shaped(nn.Linear(128, 128))
    linear.weight.data[3, 5] = 0
    assert cl.compress(linear, method=cl.Shared(3)).weight[3, 5] == 0
    assert cl.compress(linear, method=cl.Shared(1)).weight.all()


def test_pruning_shrinks_the_file():
    found = cl.report(cl.compress(pruned(bell_shaped(nn.Linear(512, 512))), method=cl.Shared(4)))
    assert found.uncoded_bytes > 512 * 512 / 2
    assert found.file_bytes < 512 * 512 / 8 + 4096


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_size_counts_coded_bytes(calibrated, tmp_path):
    model, data = bell_shaped(mlp(64, 512, 512)), correlated(64) if calibrated else None
    found = cl.report(small := cl.compress(model, data, size=170_000))
    cl.save(small, tmp_path / "file")
    assert 0.97 * 170_000 < (tmp_path / "file").stat().st_size <= 170_000 < found.uncoded_bytes


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("share", [0, 0.9])
def test_so_does_a_size_with_rules(share, calibrated):
    model = pruned(bell_shaped(mlp(64, 256, 256)), share)
    data, rules = correlated(64) if calibrated else None, {nn.Linear: cl.Shared(4)}
    free = cl.report(cl.compress(model, data, rules=rules))
    with pytest.raises(ValueError, match="smallest size") as refusal:
        cl.compress(model, data, size=1000, rules=rules)
    smallest = int(str(refusal.value).split("(")[1].split()[0])
    assert smallest < min(1.04 * free.file_bytes, free.uncoded_bytes)
    assert cl.report(cl.compress(model, data, size=smallest, rules=rules)).file_bytes <= smallest
    assert cl.report(cl.compress(model, data, size="1MB", rules=rules)) == free
    assert cl.plan(model, data, rules=rules).file_bytes == pytest.approx(free.file_bytes, 0.04)


@pytest.mark.parametrize("method", [cl.Shared(5), cl.PQ(2, 256)])
@pytest.mark.parametrize("share", [0.99, 0.8, 0.25])
def test_codes_that_would_overrun_their_bytes_use_fewer_centroids(method, share):
    (layer,) = find_layers(bell_shaped(nn.Linear(256, 256)))
    arguments = layer, Objective(layer.matrix()), method, torch.Generator()
    most = int(share * coded_bytes(quantize_layer(*arguments).indices, method))
    quantized = quantize_layer(*arguments, most_bytes=most)
    assert 0.7 * most < coded_bytes(quantized.indices, method) <= most
    assert quantized.codebook.shape == (method.centroids, method.block)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dense_in_16_bits_halves_the_file(dtype, tmp_path):
    model = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512))
    small = cl.compress(model, method=cl.Dense(dtype))
    cl.save(small, tmp_path / "file")
    assert 1.97 < cl.report(small).ratio < 2
    loaded = cl.load(tmp_path / "file", copy.deepcopy(model))
    for ours, theirs in zip(loaded.parameters(), model.parameters(), strict=True):
        assert torch.equal(ours, theirs.to(dtype).float())


def test_a_weight_beyond_float16_is_not_made_infinite():
    linear = nn.Linear(8, 8)
    linear.weight.data[0, 0] = 1e5
    assert cl.compress(linear, method=cl.Dense(torch.float16)).weight[0, 0] == 1e5
