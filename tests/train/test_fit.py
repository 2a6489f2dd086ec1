import copy
import math

import pytest
import torch
from models import mlp
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import compresslib as cl


def labelled(batches=4, size=32):
    inputs = torch.randn(batches, size, 8)
    return [(x, x[:, :3].argmax(1)) for x in inputs]


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=1e-4, atol=1e-5)


def test_matches_a_hand_written_loop():
    model, batches, losses = cl.binarize(mlp(8, 16, 3)), labelled(), []
    by_hand = copy.deepcopy(model)
    optimizer = torch.optim.AdamW([layer.latent for layer in by_hand[::2]], 0.01, weight_decay=0.3)
    optimizer.add_param_group({"params": [x.bias for x in by_hand[::2]], "weight_decay": 0})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for inputs, labels in batches * 3:
        loss = F.cross_entropy(by_hand(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    history = cl.fit(model, batches, epochs=3, lr=0.01, weight_decay=0.3)
    assert_same(model, by_hand)
    assert history.losses == pytest.approx(losses, rel=1e-4)
    assert history.epoch_losses == pytest.approx(torch.tensor(losses).view(3, 4).mean(1), rel=1e-4)


def test_accumulation_equals_larger_batches_also_in_a_short_last_step():
    model, batches = mlp(8, 16, 3), labelled(5)
    other = copy.deepcopy(model)
    joined = [tuple(map(torch.cat, zip(*part, strict=True))) for part in (batches[:3], batches[3:])]
    for net, data, accumulate in (model, batches, 3), (other, joined, 1):
        optimizer = torch.optim.SGD(net.parameters(), 0.5)
        cl.fit(net, data, optimizer=optimizer, schedule=None, accumulate=accumulate)
    assert_same(model, other)


class Keywords(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, features):
        return {"hidden": features, "logits": self.inner(features)}


class OwnLoss(Keywords):
    def forward(self, features, labels):
        return {"loss": F.cross_entropy(self.inner(features), labels - 10)}


def test_every_form_of_batch_trains_alike():
    start, batches = mlp(8, 16, 3), labelled()

    def trained(data, wrap=lambda model: model, **options):
        model = copy.deepcopy(start)
        cl.fit(wrap(model), data, epochs=2, **options)
        return model

    def reusing_buffers():
        buffers = tuple(map(torch.empty_like, batches[0]))
        for batch in batches:
            yield tuple(map(torch.Tensor.copy_, buffers, batch))

    expected = trained(batches)
    for model in (
        trained(reusing_buffers()),
        trained([(x, F.one_hot(y).float()) for x, y in batches]),
        trained([(x.view(4, 8, 8), y.view(4, 8).int()) for x, y in batches]),
        trained([{"features": x, "labels": y} for x, y in batches], Keywords),
        trained([{"features": x, "labels": y + 10} for x, y in batches], OwnLoss),
        trained(range(4), forward=lambda m, i: F.cross_entropy(m(batches[i][0]), batches[i][1])),
    ):
        assert_same(model, expected)


def test_a_stream_of_unknown_length_is_counted_in_its_first_epoch():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(labelled(2))

    fractions, loader = [], DataLoader(Stream(), batch_size=None)
    cl.fit(mlp(8, 3), loader, epochs=2, progress=lambda _, done: fractions.append(done))
    assert fractions == [0, 0, 0.5, 0.75, 1]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_learns_and_leaves_modes_and_rates_as_they_were(autocast, device):
    model = cl.binarize(nn.Sequential(*mlp(8, 64, 3), nn.BatchNorm1d(3))).to(device).eval()
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.02), set()
    model[0].register_forward_hook(lambda layer, _, out: seen.add((layer.training, out.dtype)))
    with torch.no_grad():
        history = cl.fit(
            model,
            labelled(),
            epochs=15,
            optimizer=optimizer,
            autocast=autocast,
            after_epoch=lambda _: model.eval(),
        )
    assert history.epoch_losses[-1] < history.epoch_losses[0] / 2
    assert seen == {(True, autocast or torch.float32)}
    assert not any(module.training for module in model.modules())
    assert optimizer.param_groups[0]["lr"] == 0.02
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_compressed_model_keeps_its_codes():
    small = cl.compress(mlp(8, 64, 3), method=cl.PQ(2, 4))
    codes, history = small[0].codes.clone(), cl.fit(small, labelled(), epochs=10, lr=0.02)
    assert history.epoch_losses[-1] < 0.7 * history.epoch_losses[0]
    assert torch.equal(small[0].codes, codes)


@pytest.mark.parametrize("stochastic", [False, True])
def test_norms_describe_the_network_that_is_shipped(stochastic):
    model, batches = nn.Sequential(nn.Linear(8, 3), nn.Dropout(), nn.BatchNorm1d(3)), labelled()
    model = cl.binarize(model, stochastic=stochastic)
    cl.fit(model, iter(batches), settle_norms=None if stochastic else True)
    outputs = cl.freeze(model)[0](torch.stack([inputs for inputs, _ in batches]))
    torch.testing.assert_close(model[2].running_var, outputs.var(1).mean(0))
    assert model[2].momentum == 0.1


def test_a_nan_stops_training_before_it_reaches_the_weights():
    model, batches = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3)), labelled()
    batches[2][0][0, 0] = math.nan
    with pytest.raises(FloatingPointError, match="nan at batch 2"):
        cl.fit(model, batches)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert model[1].running_mean.any()


def test_settling_weighs_batches_by_size_and_leaves_fixed_norms():
    class Fixed(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model, inputs = nn.Sequential(nn.BatchNorm1d(3), Fixed(3)), torch.randn(130, 3)
    cl.fit(model, [(x, torch.zeros(len(x)).long()) for x in inputs.split(128)], settle_norms=True)
    torch.testing.assert_close(model[0].running_mean, inputs.mean(0))
    assert not model[1].running_mean.any()


def test_an_optimizer_from_before_a_change_of_form_is_refused():
    model = cl.freeze(cl.binarize(mlp(8, 3)))
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="lacks the weights of '0'"):
        cl.fit(cl.unfreeze(model), labelled(), optimizer=optimizer)
    with pytest.raises(ValueError, match="freeze a copy"):
        cl.fit(model, labelled(), epochs=2, after_epoch=lambda history: cl.freeze(model))


def test_a_scheduler_of_the_users_replaces_the_default():
    model = mlp(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.4)
    halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    cl.fit(model, labelled(), epochs=2, optimizer=optimizer, after_epoch=lambda _: halving.step())
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no batches"),
        ([torch.ones(4, 8)], {}, "needs labels"),
        ([(torch.ones(4, 8), *torch.ones(2, 4).long())], {}, "which they are"),
        ([(torch.ones(4, 8), torch.ones(4, 3))], {}, "neither classes nor probabilities"),
        ([(torch.ones(4, 8), torch.ones(5).long())], {}, r"shape \(5,\)"),
        (labelled(), {"epochs": 0}, "epochs must be"),
        (labelled(), {"lr": -1}, "lr must be"),
        (labelled(), {"autocast": True}, "autocast must be"),
        (labelled(), {"optimizer": torch.optim.SGD(mlp(8, 3).parameters())}, "holds none"),
    ],
)
def test_bad_requests_are_named(batches, options, message):
    with pytest.raises(ValueError, match=message):
        cl.fit(mlp(8, 3), batches, **options)
