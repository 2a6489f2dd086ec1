import json
import sys
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from models import convnet, trained_convnet
from PIL import Image
from safetensors.torch import load_file

import compresslib as cl


@pytest.fixture
def command(command):
    cl.save(cl.compress(trained_convnet(), method=cl.Shared(5)), "small.safetensors")
    return command


def test_export_a_named_architecture(command):
    dense = timm.create_model("test_resnet", num_classes=7).eval()
    cl.save(small := cl.compress(dense, method=cl.PQ(4, 16)), "named.safetensors")
    command("export named.safetensors -o named.onnx")
    inputs = torch.randn(2, *dense.pretrained_cfg["input_size"])
    (outputs,) = onnxruntime.InferenceSession("named.onnx").run(None, {"x": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), small(inputs), rtol=1e-3, atol=1e-3)


def test_export_another_model(command):
    line = "export small.safetensors -o small.onnx"
    assert "pass --model" in command(line, 2)
    line += " --model models:convnet"
    assert "pass --input-shape" in command(line, 2)
    assert "takes sizes" in command(f"{line} --input-shape 1,-3", 2)
    assert "does not run on" in command(f"{line} --input-shape 1,4,10,10", 2)
    command(f"{line} --input-shape 1,3,10,10")
    assert onnxruntime.InferenceSession("small.onnx").get_inputs()[0].shape[1:] == [3, 10, 10]

    command("export small.safetensors -o dense.safetensors")
    convnet().load_state_dict(load_file("dense.safetensors"))
    assert "overwrite" in command("export small.safetensors -o small.safetensors", 2)
    assert "name a .onnx" in command("export small.safetensors -o small.pt", 2)
    assert "No such file" in command("export small.safetensors -o nowhere/dense.safetensors", 2)


def test_inspect_draws_and_prints(command):
    shown = json.loads(command("inspect small.safetensors --json --plot sizes.png"))
    assert shown["file_bytes"] == Path("small.safetensors").stat().st_size < shown["uncoded_bytes"]
    colours = {colour[:3] for _, colour in Image.open("sizes.png").getcolors(1 << 20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # the bars of bytes and of errors
    assert "name a .png" in command("inspect small.safetensors --plot sizes.txt", 2)


def test_inspect_gives_the_size_of_an_older_file(command):
    file = Path(__file__).parent.parent / "storage/version-1.safetensors"
    assert json.loads(command(f"inspect {file} --json"))["file_bytes"] == file.stat().st_size


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "[plot]" in command("inspect small.safetensors --plot sizes.png", 2)
