"""What keeps the loop as fast as a hand-written one must not change what it does."""

import copy
import warnings

import pytest
import torch
from models import mlp
from torch import nn
from torch.nn import functional as F
from torch.optim import optimizer as torch_optimizer
from torch.testing import assert_close

import compresslib as cl
from compresslib.train.optimizers import adam, stepper


def labelled(count, device="cpu"):
    return [(x, x[:, :3].argmax(1)) for x in torch.randn(count, 16, 8, device=device)]


def test_the_bare_step_is_torchs_also_for_layers_that_sit_steps_out(device):
    layers = nn.ModuleList(nn.Linear(8, 3) for _ in range(3)).to(device)
    twins = copy.deepcopy(layers)
    ours, theirs = adam(layers, 0.1, 0.2), adam(twins, 0.1, 0.2)
    assert stepper(ours) != ours.step
    for place, (inputs, labels) in zip([0, 0, 1, 0, 1, 1, 2, 0], labelled(8, device), strict=True):
        for model, step in (layers, stepper(ours)), (twins, theirs.step):
            F.cross_entropy(model[place](inputs), labels).backward()
            step()
            model.zero_grad()
    assert_close(layers.state_dict(), twins.state_dict(), rtol=0, atol=0)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("when", ["pre", "post"])
def test_global_optimizer_hooks_run_once_a_step(when):
    register, calls = getattr(torch_optimizer, f"register_optimizer_step_{when}_hook"), []
    with register(lambda optimizer, args, kwargs: calls.append(args == (optimizer,))):
        cl.fit(mlp(8, 3), labelled(5))
    assert calls == [True] * 5


def test_labels_that_distill_has_no_use_for_may_be_sparse():
    batches = [(inputs, F.one_hot(labels, 3).to_sparse()) for inputs, labels in labelled(5)]
    assert len(cl.distill(mlp(8, 3), mlp(8, 3), batches, hold_out=False).losses) == 5


def waits_for_gpu(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


JOBS = {
    "fit": lambda model, batches: cl.fit(model, batches),
    "float16": lambda model, batches: cl.fit(model, batches, autocast=torch.float16),
    "binary": lambda model, batches: cl.fit(cl.binarize(model), batches),
    "probabilities": lambda model, batches: cl.fit(
        model, [(x, x[:, :3].softmax(1)) for x, _ in batches]
    ),
    "distill": lambda model, batches: cl.distill(model, mlp(8, 3).cuda(), batches),
    "labels and features": lambda model, batches: cl.distill(
        model, mlp(8, 3).cuda(), batches, alpha=0.5, features="0"
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cuda", "cpu", "pinned"])
@pytest.mark.parametrize("job", JOBS)
def test_no_step_waits_for_the_gpu(job, place):
    def waits(count):
        model, batches = mlp(8, 16, 3).cuda(), labelled(count, place.replace("pinned", "cpu"))
        if place == "pinned":
            batches = [(x.pin_memory(), y.pin_memory()) for x, y in batches]
        return waits_for_gpu(lambda: JOBS[job](model, batches))

    assert 0 < waits(45) <= waits(15) + 2
