import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from models import trained_convnet
from PIL import Image
from safetensors.torch import save_file

import compresslib as cl
from compresslib.cli import doctor

FACTORY = "models:convnet --weights weights.pt --image-size 10 --mean .5,.5,.5 --std .2,.2,.2"


@pytest.fixture
def command(command):
    torch.save({"state_dict": trained_convnet().state_dict(), "epoch": 3}, "weights.pt")
    for folder in "photos", "val":
        for index in range(60):
            pixels = torch.randint(128, (12, 12, 3), dtype=torch.uint8)
            pixels[..., index % 3] += 127
            Path(folder, str(index % 3)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.numpy()).save(f"{folder}/{index % 3}/{index}.png")
    return command


def test_compress_inspect_and_evaluate_a_factory(command):
    printed = command(f"compress {FACTORY} --data photos --size 6KiB -o small.st")
    assert Path("small.st").stat().st_size <= 6 << 10
    assert command("inspect small.st") == printed
    assert json.loads(command("inspect small.st --json"))["samples"] == 60

    assert "pass --model" in command("evaluate small.st --data val", 2)
    assert "other dense weights" in command(
        "evaluate small.st --data val --model models:convnet", 2
    )
    line = "evaluate small.st --data val --model models:convnet --weights weights.pt"
    result = json.loads(command(f"{line} --max-drop 5 --json"))
    assert result["dense_top1"] == 1
    assert result["kl"] < 0.01

    wrecked = cl.load("small.st", trained_convnet())
    wrecked[8].bias.data[9] = 1000
    cl.save(wrecked, "small.st")
    assert "fell by 100.00 points" in command(f"{line} --max-drop 5", 1)


def test_a_recipe_and_distillation(command):
    recipe = "--recipe bit-goes-down-large --layer-steps 0 --global-epochs 0"
    command(f"compress {FACTORY} --data photos {recipe} --workdir work -o small.st")
    assert "other settings" in command(f"compress {FACTORY} --workdir work -o small.st", 2)
    assert "need a --recipe" in command(f"compress {FACTORY} --layer-steps 1 -o small.st", 2)

    faded = cl.load("small.st", trained_convnet())
    faded[8].codebook.data /= 8
    cl.save(faded, "small.st")
    assert "pass --model" in command("distill small.st --data photos -o better.st", 2)
    dense = "--model models:convnet --weights weights.pt"
    before = json.loads(command(f"evaluate small.st --data val {dense} --json"))
    line = f"distill small.st {dense} --data photos --lr .04 --batch-size 9 --workdir work"
    after = json.loads(command(f"{line} --val val --json -o better.st"))
    assert after["comparison"]["kl"] < 0.8 * before["kl"]
    assert abs(Path("better.st").stat().st_size - Path("small.st").stat().st_size) <= 8
    command(f"{line} -o again.st")
    assert Path("again.st").read_bytes() == Path("better.st").read_bytes()
    assert "share images" in command(f"{line} --val photos -o better.st", 2)


def test_past_the_cap_the_report_counts_the_images(command):
    printed = command(
        f"compress {FACTORY} --data photos --val val --max-drop 50 --memory 72KB -o small.st"
    )
    assert "20 samples, a seeded subset of 60" in printed
    assert "Top-1" in printed
    both = json.loads(command(f"compress {FACTORY} --val val --json -o small.st"))
    assert (both["samples"], both["comparison"]["samples"]) == (0, 60)


def test_a_timm_folder_brings_its_own_preprocessing_and_classes(command):
    model = timm.create_model("test_resnet", num_classes=3)
    Path("mine").mkdir()
    save_file(model.state_dict(), "mine/model.safetensors")
    settings = model.pretrained_cfg | {"input_size": [3, 32, 32], "num_classes": 3}
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": settings}
    Path("mine/config.json").write_text(json.dumps(config))
    command("compress mine --data photos --ratio 6 -o small.st")
    assert cl.load("small.st").num_classes == 3
    assert json.loads(command("evaluate small.st --data val --json"))["kl"] is None
    assert json.loads(command("evaluate small.st --data val --model mine --json"))["kl"] < 0.1
    assert "own weights" in command("compress mine -o mine/model.safetensors", 2)


def test_a_torchvision_model_with_its_own_weights(command):
    save_file(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "w.safetensors")
    command("compress torchvision/squeezenet1_1 --weights w.safetensors --ratio 5 -o small.st")
    assert cl.load("small.st")(torch.randn(1, 3, 64, 64)).shape == (1, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"compress {FACTORY} -o nowhere/small.st", "cannot write to the folder nowhere"),
        (f"compress {FACTORY} -o weights.pt", "overwrite the model's own weights"),
        (f"compress {FACTORY} -o small.st --size [red]big", "'[red]big'"),
        (f"compress {FACTORY} -o small.st --size 1KiB --data photos", "smallest size"),
        (f"compress {FACTORY} -o small.st --data absent", "absent is not a folder"),
        (f"compress {FACTORY} -o small.st --max-drop 1", "needs labelled images"),
        (f"compress {FACTORY} -o small.st --data val --val val", "share images"),
        ("compress models:convnet --mean 0 --std 1 --data photos -o small.st", "fails on images"),
        ("compress torch.nn:Linear -o small.st", "without arguments"),
        ("compress models:absent -o small.st", "cannot import"),
        ("compress torchvision/absent -o small.st", "no image classifier"),
        ("compress weights.pt -o small.st", "package.module:factory"),
        ("compress models:convnet --weights val/0/0.png -o small.st", "not a state dict"),
        ("inspect weights.pt", "not a safetensors file"),
        ("inspect absent.st", "No such file"),
    ],
)
def test_bad_input_gets_a_message(command, line, message):
    assert message in command(line, 2)
    assert not Path("small.st").exists()


def test_doctor_fails_when_a_kernel_is_wrong(command, monkeypatch):
    module = doctor.import_module("compresslib.ops.assign")
    monkeypatch.setattr(
        module, "_assign", lambda points, *_: torch.zeros(len(points), dtype=torch.int64)
    )
    command("doctor", 1)
