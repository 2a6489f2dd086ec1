"""Two gloo processes on loopback, started by torchrun."""

import os
import runpy
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch
from models import needs_greenlet, trained_convnet
from PIL import Image
from torch.testing import assert_close

import compresslib as cl
from compresslib.quantize.moments import Moments

WORKER = Path(__file__).with_name("worker.py")
SHARDS = "same", "uneven", "one empty"
pytestmark = [pytest.mark.slow, needs_greenlet]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    torch.save(trained_convnet().state_dict(), folder / "weights.pt")
    (folder / "photos").mkdir()
    for index, pixels in enumerate(torch.randint(256, (70, 12, 12, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).save(folder / "photos" / f"{index}.png")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    environment = {"PYTHONPATH": ":".join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, *launch.split(), WORKER, folder]
    subprocess.run(line, env=os.environ | environment, check=True, timeout=300)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"results-{rank}.pt") for rank in range(2)]


def test_every_process_ends_with_the_same_model(ranks):
    for key in ranks[0].keys() & ranks[1].keys() - {"errors"}:
        assert_close(ranks[0][key][0], ranks[1][key][0], rtol=0, atol=0)
        assert ranks[0][key][1] == ranks[1][key][1]


def test_training_is_that_of_one_process_that_accumulates(ranks):
    for shard in "same", "uneven":
        assert_close(ranks[0]["fit", shard], ranks[0]["alone"])
    assert_close(ranks[0]["wrapped"], ranks[0]["alone"])
    assert_close(ranks[0]["fit", "one empty"], runpy.run_path(str(WORKER))["fitted"]("same"))


@pytest.mark.parametrize("shard", SHARDS)
def test_calibration_sees_every_sample_once(ranks, shard):
    alone = runpy.run_path(str(WORKER))["compressed"]("same", method=cl.PQ(4, 16))[1]
    for job in "method", "size", "recipe":
        report = ranks[0][job, shard][1]
        assert report["samples"] == report["samples_offered"] == 200
    layers = ranks[0]["method", shard][1]["layers"]
    assert [layer["samples"] for layer in layers] == [200, 40, 200]
    errors = [layer["error"] for layer in alone["layers"]]
    assert [layer["error"] for layer in layers] == pytest.approx(errors, 0.1)


def test_pooled_moments_are_those_of_all_rows():
    shards = torch.randn(50, 9) + 3, torch.randn(7, 9) - 20, torch.empty(0, 9)
    parts = [Moments(6, 6, 3, torch.device("cpu")) for _ in range(4)]
    parts[3].add(torch.cat(shards), 57)
    for part, rows in zip(parts, shards, strict=False):
        part.add(rows, len(rows))
    meeting, offered = Barrier(3), []

    def add_up(tensors):
        offered.append(tensors)
        meeting.wait()
        totals = [sum(each) for each in zip(*offered[-3:], strict=True)]
        meeting.wait()
        torch._foreach_copy_(tensors, totals)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda part: part.pool(add_up), parts[:3]))
    for part in parts:
        part.finish(centred=True)
    found = [(p.samples, p.mean, p.inputs, p.cross, p.output_variance) for p in parts]
    assert_close(found[:3], [found[3]] * 3, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sampled", [False, True])
def test_distill_divides_the_samples_and_holds_some_out_everywhere(ranks, sampled):
    (_, losses, first), (_, _, second) = (rank["distill", sampled] for rank in ranks)
    seen = Counter(first) + Counter(second)
    assert len(seen) == 90 and max(seen.values()) == 3 and seen.total() >= 266
    assert first.keys() & second.keys() and losses[-1] < losses[0]


def test_each_process_holds_out_a_tenth_of_its_own_data(ranks):
    assert ranks[0]["own data", 0] == ranks[1]["own data", 1] == 18 + 27
    assert ranks[0]["no data", 0] == ranks[1]["no data", 1] == 18


def test_a_distributed_run_resumes(ranks):
    assert_close(ranks[0]["resumed"][:2], ranks[0]["distill", False][:2], rtol=0, atol=0)


def test_every_process_gets_an_error(ranks):
    for rank in ranks:
        expected = "other settings", "different settings: accumulate", "nan at batch 1"
        assert all(words in error for words, error in zip(expected, rank["errors"], strict=True))


def test_one_process_writes_the_file(folder):
    written = sorted(path.name for path in folder.glob("*-[01]"))
    assert written == ["distilled-0", "small-0"]
