import copy
import pickle

import pytest
import torch
from torch import distributed, nn

import compresslib as cl
from compresslib.nn import BinaryLinear


def loss_of(model):
    """It uses the weights twice before one backward pass."""
    return (model(model(torch.randn(16, 8))) - 100).square().mean()


def step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    optimizer.step(closure)


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.defaults["lr"] * parameter.grad


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.SGD,
        torch.optim.RMSprop,
        lambda parameters, lr: torch.optim.AdamW(parameters, lr, fused=True),
        lambda parameters, lr: torch.optim.LBFGS(parameters, 1e4 * lr, max_iter=1),
        Plain,
    ],
)
def test_every_optimizer_clips_the_latent_weights_and_nothing_else(make, device):
    with torch.device(device):
        layer, bystander = BinaryLinear(8, 8), BinaryLinear(8, 8)
        bystander.latent.data.fill_(3)
        step(layer, make(layer.parameters(), lr=5))
    assert layer.latent.abs().max() == 1
    assert layer.bias.abs().max() > 1
    assert (bystander.latent == 3).all()


def assigned(layer):
    other = BinaryLinear(8, 8, frozen=True, device="meta")
    other.load_state_dict(layer.state_dict(), assign=True)
    return other


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        assigned,
        lambda layer: cl.unfreeze(cl.freeze(layer)),
        lambda layer: cl.binarize(nn.Linear(8, 8)),
    ],
)
def test_copies_are_clipped(change):
    layer = change(BinaryLinear(8, 8))
    step(layer, torch.optim.SGD(layer.parameters(), 5))
    assert layer.latent.abs().max() == 1


def test_updates_by_hand_are_clipped_before_their_next_use():
    layer = BinaryLinear(8, 8)
    for _ in range(2):
        loss_of(layer).backward()
        assert layer.latent.abs().max() <= 1
        layer.latent.data -= 5 * layer.latent.grad
        assert layer.latent.abs().max() > 1
    assert copy.deepcopy(layer).weight.abs().max() <= 1
    penalty = layer.latent.square().sum()
    (penalty + loss_of(layer)).backward()
    assert layer.latent.abs().max() == 1


@pytest.mark.slow
def test_a_compiled_model_and_a_compiled_step():
    layer = BinaryLinear(8, 8, stochastic=True)
    model = torch.compile(layer, fullgraph=True, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 5)
    for update in optimizer.step, torch.compile(lambda: optimizer.step(), backend="eager"):
        before = layer.latent.detach().clone()
        loss_of(model).backward()
        update()
        assert layer.latent.abs().max() == 1
        assert not torch.equal(layer.latent, before)
        layer.reset_parameters()


@pytest.mark.slow
def test_distributed_data_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(BinaryLinear(8, 8))
        optimizer = torch.optim.Adam(model.parameters(), 5)
        for _ in range(2):
            step(model, optimizer)
            assert model.module.latent.abs().max() == 1
    finally:
        distributed.destroy_process_group()
