"""A run that is broken off and started again ends with the result of an unbroken one."""

import random
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from noisy import Noisy
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import compresslib as cl
from compresslib.train import loop


class Killed(BaseException):
    pass


class Secretive:
    """Holds random state that nothing else can see."""

    def __init__(self):
        self._batches, self._draw = list(DataLoader(Noisy(), 10)), random.Random(2)

    def __iter__(self):
        self._draw.shuffle(self._batches)
        yield from self._batches


SOURCES = {
    "list": lambda: list(DataLoader(Noisy(), 10)),
    "loader": lambda: DataLoader(Noisy(), 10, shuffle=True),
    "own generator": lambda: DataLoader(
        Noisy(), 10, shuffle=True, generator=torch.Generator().manual_seed(3)
    ),
    "epoch sampler": lambda: DataLoader(Noisy(), 10, sampler=DistributedSampler(Noisy(), 1, 0)),
    "workers": lambda: DataLoader(Noisy(), 10, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(Noisy(), 10, True, num_workers=1, persistent_workers=True),
    "secretive": Secretive,
}


def network():
    layers = nn.Conv2d(2, 8, 2), nn.BatchNorm2d(8), nn.Dropout(0.2), nn.Flatten(), nn.Linear(32, 4)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def program(job, source):
    """What a fresh process would make."""
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    model, teacher, batches = network(), network(), SOURCES[source]()
    if job == "binary":
        model = cl.binarize(model, stochastic=True)
    if job == "codebook":
        model = cl.compress(teacher, method=cl.PQ(4, 4))
        model[1].running_mean += 3  # so that they are measured again

    def call(**options):
        options = {"epochs": 3, "accumulate": 2} | options
        if job == "fit":
            return cl.fit(model, batches, autocast=torch.float16, **options)
        return cl.distill(model, teacher, batches, **options)

    return model, call


def dying(steps, seen=None):
    """A log that ends the run after so many steps."""
    seen = [] if seen is None else seen

    def log(entry):
        seen.append(entry["step"])
        if len(seen) == steps:
            raise Killed

    return log


@pytest.fixture
def every_step(monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SPACING", 0)


@pytest.mark.parametrize(
    ("job", "source"),
    [("fit", s) for s in SOURCES]
    + [(job, "loader") for job in ("dense", "binary", "codebook")]
    + [("dense", "secretive"), ("codebook", "list")],
)
def test_a_run_that_dies_again_and_again(job, source, every_step, tmp_path):
    unbroken, call = program(job, source)
    expected, history, starts = call(), None, []
    while history is None:
        (model, call), seen = program(job, source), []
        torch.rand(len(starts))  # a restart need not arrive with the same random state
        with suppress(Killed):
            history = call(workdir=tmp_path, log=dying(3, seen))
        starts += seen[:1]
    assert starts == [1, 3, 5, 7, 9] and history == expected
    assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)

    model, call = program(job, source)
    assert call(workdir=tmp_path, log=dying(1)) == expected
    assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("job", ["fit", "binary", "codebook"])
@pytest.mark.parametrize("steps", [1, 5])
def test_the_call_can_be_repeated_on_the_half_trained_model(job, steps, tmp_path):
    unbroken, call = program(job, "own generator")
    expected, (model, call) = call(), program(job, "own generator")
    with pytest.raises(Killed):
        call(workdir=tmp_path, log=dying(steps))
    assert call(workdir=tmp_path) == expected
    assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_folder_from_another_run_is_refused(tmp_path):
    def call(seed=0, teacher=1, rows=4, **options):
        torch.manual_seed(teacher)
        teacher = network()
        torch.manual_seed(seed)
        batches = Noisy().rows.split(10)
        batches[-1][-1] = rows
        cl.distill(network(), teacher, batches, workdir=tmp_path, **options)

    call()
    changes = {
        "epochs was 1 and is now 2": {"epochs": 2},
        "temperature=2": {"temperature": 2},
        "schedule": {"schedule": lambda done: 1 - done},
        "forward": {"forward": lambda model, batch: model(-batch)},
        "first weights": {"seed": 5},
        "teacher's fingerprint": {"teacher": 5},
        "data's fingerprint": {"rows": 5},
    }
    for words, change in changes.items():
        with pytest.raises(ValueError, match=f"other settings.*{words}"):
            call(**change)
    call(progress=None)


def test_changed_code_and_seeds_are_refused(tmp_path):
    def call(smoothing=0.0, dropout=0.2, seed=0, trains=True):
        torch.manual_seed(0)
        model, order = network(), torch.Generator().manual_seed(seed)
        model[2].p = dropout
        model[0].requires_grad_(trains)
        loss = partial(nn.functional.cross_entropy, label_smoothing=smoothing)
        cl.fit(model, DataLoader(Noisy(), 10, True, generator=order), loss=loss, workdir=tmp_path)

    call()
    for change in {"smoothing": 0.5}, {"dropout": 0.2001}, {"seed": 1}, {"trains": False}:
        with pytest.raises(ValueError, match="other settings"):
            call(**change)
    call()


def test_a_damaged_checkpoint_is_named(tmp_path):
    program("fit", "list")[1](workdir=tmp_path)
    data = bytearray((file := tmp_path / "fit" / "checkpoint.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        program("fit", "list")[1](workdir=tmp_path)


def test_a_torch_scheduler_is_refused(tmp_path):
    optimizer = torch.optim.SGD((model := network()).parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match="schedule="):
        cl.fit(model, SOURCES["list"](), optimizer=optimizer, workdir=tmp_path)
