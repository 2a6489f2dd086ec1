"""What each of two processes does under torchrun. It saves its results for the tests to judge."""

import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from models import convnet, images, trained_convnet
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import compresslib as cl
from compresslib.cli import main
from compresslib.train import loop

RANK, FOLDER = int(os.environ.get("RANK", 0)), Path(sys.argv[-1])


class Killed(BaseException):
    pass


def die_at(step):
    def log(entry):
        if entry["step"] == step:
            raise Killed

    return log


class Branches(nn.Module):
    """Only batches with a positive first value take the second layer."""

    def __init__(self):
        super().__init__()
        self.first, self.rare, self.last = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.last(self.rare(hidden) if x[0, 0] > 0 else hidden)


def branching():
    """A model, and five labelled batches of which only the second takes the rare branch."""
    torch.manual_seed(0)
    rows = torch.randn(5, 40, 32) + torch.randn(5, 1, 32)
    rows[:, :, 0] = torch.tensor([-1, 1, -1, -1, -1])[:, None]
    return Branches(), list(zip(rows, torch.randint(8, (5, 40)), strict=True))


SHARDS = {
    "same": lambda batches: batches,
    "uneven": lambda batches: batches[RANK::2],
    "one empty": lambda batches: batches * RANK,
}


def fitted(shard, **options):
    model, batches = branching()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    history = cl.fit(model, SHARDS[shard](batches), epochs=2, optimizer=optimizer, **options)
    return model.state_dict(), history.losses


def compressed(shard, **options):
    model, batches = branching()
    small = cl.compress(model, SHARDS[shard](batches), **options)
    return small.state_dict(), cl.report(small).to_dict()


def distilled(sampled, **options):
    torch.manual_seed(0)
    teacher, rows, seen = trained_convnet(), torch.cat(images(5, 20)), Counter()
    torch.manual_seed(RANK)
    student = convnet().append(nn.Dropout(0.1))
    student.register_forward_pre_hook(
        lambda m, x: seen.update(x[0][:, 0, 0, 0].tolist() if m.training else ())
    )
    order = {"sampler": DistributedSampler(rows)} if sampled else {"shuffle": True}
    history = cl.distill(student, teacher, DataLoader(rows, 10, **order), epochs=3, **options)
    return student.state_dict(), history.held_out_losses, dict(seen)


def wrapped():
    model, batches = branching()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    history = cl.fit(
        nn.parallel.DistributedDataParallel(model), batches[RANK::2], epochs=2, optimizer=optimizer
    )
    return model.state_dict(), history.losses


def own_data(empty):
    """How many batches all trained on, where each has its own data set, or one has none."""
    rows = torch.randn(100 + 50 * RANK, 4, generator=torch.Generator().manual_seed(RANK))
    torch.manual_seed(0)
    batches = [] if empty else DataLoader(rows, 5)
    return len(cl.distill(nn.Linear(4, 4), nn.Linear(4, 4), batches).losses)


def error_of(call):
    try:
        call()
    except (ValueError, FloatingPointError) as error:
        return str(error)


def spoiled():
    model, batches = branching()
    batches[1][0][3, 3] = torch.nan
    cl.fit(model, batches)


def run():
    loop._CHECKPOINT_SECONDS = loop._CHECKPOINT_SPACING = 0
    results = {}
    for shard in SHARDS:
        results["fit", shard] = fitted(shard)
        results["method", shard] = compressed(shard, method=cl.PQ(4, 16))
        results["size", shard] = compressed(shard, ratio=3, workdir=FOLDER / shard)
        results["recipe", shard] = compressed(shard, recipe="bit-goes-down-small")
    for sampled in False, True:
        results["distill", sampled] = distilled(sampled)
    for step in 2, 7, 0:
        with suppress(Killed):
            results["resumed"] = distilled(False, workdir=FOLDER, log=die_at(step))
    results["wrapped"] = wrapped()
    results["own data", RANK] = own_data(0)
    results["no data", RANK] = own_data(RANK)
    results["errors"] = [
        error_of(lambda: distilled(False, workdir=FOLDER, temperature=2)),
        error_of(lambda: fitted("same", accumulate=1 + RANK)),
        error_of(spoiled),
    ]
    if RANK == 0:
        results["alone"] = fitted("same", accumulate=2, distributed=False)
    torch.save(results, FOLDER / f"results-{RANK}.pt")

    os.chdir(FOLDER)
    dense = "models:convnet --weights weights.pt --data photos"
    for line in (
        f"compress {dense} --image-size 10 --size 6KiB -o small-{RANK}",
        f"distill small-0 --model {dense} -o distilled-{RANK}",
    ):
        with suppress(SystemExit):
            main(line.split())
        torch.distributed.barrier()


if __name__ == "__main__":
    run()
