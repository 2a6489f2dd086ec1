import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch
from models import images, needs_greenlet, snapshot, trained_convnet
from torch.utils.data import DataLoader

import compresslib as cl

pytestmark = needs_greenlet
JOBS = {
    "size": {"size": "6KiB"},
    "recipe": {"recipe": cl.BitGoesDown(layer_steps=3, global_epochs=2)},
}


class Killed(BaseException):
    pass


def loader():
    rows = torch.cat(images(3))
    return DataLoader(rows, 24, shuffle=True, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("job", JOBS)
def test_compress_resumes_wherever_it_died(job, tmp_path):
    def call(**options):
        torch.manual_seed(1)
        return cl.compress(dense, loader(), **JOBS[job], **options)

    dense, stages = trained_convnet(), []
    expected = call(progress=lambda stage, _: stages.append(stage))
    for moment in range(0, len(stages), 2):
        seen, folder = [], tmp_path / str(moment)

        def die(stage, _, seen=seen, moment=moment):
            seen.append(stage)
            if len(seen) == moment + 1:
                raise Killed

        with pytest.raises(Killed):
            call(workdir=folder, progress=die)
        resumed = call(workdir=folder, progress=die)
        assert snapshot(resumed) == snapshot(expected)
        assert cl.report(resumed) == cl.report(expected)
        done = [stage for stage in seen if stage.startswith(("Trying", "Quantizing"))]
        assert len(done) == len(set(done))


def test_a_folder_from_another_run_is_refused(tmp_path):
    options = {"model": trained_convnet(), "batches": images(2), "size": "6KiB"}
    cl.plan(**options, workdir=tmp_path)
    changes = {
        "most bytes was 6144 and is now 7168": {"size": "7KiB"},
        "seed": {"seed": 1},
        "rules": {"rules": {"0": cl.Dense()}},
        "model's fingerprint": {"model": trained_convnet()},
        "data's fingerprint": {"batches": images(2)},
    }
    for words, change in changes.items():
        with pytest.raises(ValueError, match=f"other settings.*{words}"):
            cl.compress(**options | change, workdir=tmp_path)
    assert snapshot(cl.compress(**options, workdir=tmp_path)) == snapshot(cl.compress(**options))


PROGRAM = """
import sys, torch, compresslib as cl
from models import images, trained_convnet
from compresslib.train import loop

loop._CHECKPOINT_SECONDS = loop._CHECKPOINT_SPACING = 0
torch.manual_seed(0)
dense, batches = trained_convnet(), images(12)
small = cl.compress(dense, batches, size="5KiB", workdir=sys.argv[1])
cl.distill(small, dense, batches, epochs=5, workdir=sys.argv[1])
cl.save(small, sys.argv[1] + "/small")
"""


@pytest.mark.slow
def test_a_process_that_is_really_killed(tmp_path):
    def start(name):
        environment = os.environ | {"PYTHONPATH": ":".join(sys.path), "OMP_NUM_THREADS": "1"}
        return subprocess.Popen([sys.executable, "-c", PROGRAM, tmp_path / name], env=environment)

    unbroken = start("unbroken")
    for sign in "compress/layer-0.safetensors", "distill/checkpoint.safetensors":
        process = start("broken")
        while process.poll() is None and not (tmp_path / "broken" / sign).exists():
            time.sleep(0.002)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.01)
        process.kill()
        process.wait()
    assert start("broken").wait() == unbroken.wait() == 0
    assert (tmp_path / "broken/small").read_bytes() == (tmp_path / "unbroken/small").read_bytes()
