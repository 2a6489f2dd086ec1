import json
from pathlib import Path

import pytest
import torch
from models import convnet, images, layers, snapshot, trained_convnet
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import compresslib as cl
from compresslib.cli import main
from compresslib.storage import container

HERE = Path(__file__).parent


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


SKELETONS = {
    "dense": convnet,
    "meta": lambda: convnet().to("meta"),
    "binary": lambda: cl.binarize(convnet()),
    "codebook": lambda: cl.compress(convnet(), method=cl.PQ(4, 4)),
}


@pytest.mark.parametrize("skeleton", SKELETONS)
@pytest.mark.parametrize("frozen", [False, True])
def test_nothing_is_lost(frozen, skeleton, path):
    rules = {"3": cl.Binary(activations=True), "8": cl.Binary(stochastic=True)}
    model, inputs = cl.binarize(trained_convnet(), rules=rules), images(1)[0]
    expected = model(inputs)
    cl.save(cl.freeze(model) if frozen else model, path)
    loaded = cl.load(path, SKELETONS[skeleton]())
    assert snapshot(loaded)[0] == snapshot(model)[0]
    assert repr(loaded) == repr(model)
    assert torch.equal(loaded(inputs), expected)
    assert cl.report(loaded) == cl.report(model)
    assert cl.report(model).file_bytes == path.stat().st_size
    assert ("latent" in layers(loaded)["0"].note) != frozen

    optimizer = torch.optim.Adam(cl.unfreeze(loaded).parameters(), 5)
    loaded(inputs).sum().backward()
    optimizer.step()
    assert loaded[8].latent.abs().max() == 1


def test_a_frozen_layer_takes_one_bit_a_weight(path, capsys):
    layer = cl.freeze(cl.binarize(nn.Linear(1024, 1024, bias=False)))
    cl.save(layer, path)
    payload, scales = 128 << 10, 4 << 10
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) == payload + scales
    assert payload + scales < path.stat().st_size < payload + scales + 1024
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"compresslib": "4"}
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(path), "--json"])
    shown = json.loads(capsys.readouterr().out)
    assert shown["float32_bytes"] == 4 << 20
    assert (shown["layers"][0]["method"], shown["layers"][0]["file_bytes"]) == (
        "binary",
        payload + scales,
    )


def test_bits_follow_the_dense_weight_without_gaps(path):
    layer = cl.nn.BinaryConv2d(2, 3, (1, 2), bias=False, frozen=True)
    layer.set_weight(torch.tensor([1.0, -1, 1, 1, 1, 1, 1, -1, -1, 1, -1, 1]).view(3, 2, 1, 2))
    cl.save(layer, path)
    manifest, parts = container.read(path)
    stored = {entry.names[0]: part for entry, part in zip(manifest.tensors, parts, strict=True)}
    assert stored["bits"].tolist() == [0b10000010, 0b0101]


def test_a_version_2_file_opens():
    loaded = cl.load(HERE / "version-2.safetensors", convnet())
    assert [(loaded[i].frozen, loaded[i].centre) for i in (0, 3, 8)] == [
        (False, False),
        (True, True),
        (True, False),
    ]
    expected = load_file(HERE / "version-2-outputs.safetensors")
    torch.testing.assert_close(
        loaded(expected["inputs"]), expected["outputs"], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"frozen": False}, "only in the file"), ({"device": "cpu"}, "malformed manifest")],
)
def test_settings_that_do_not_fit_are_refused(settings, message, path):
    cl.save(cl.nn.BinaryLinear(8, 8, frozen=True), path)
    manifest, parts = container.read(path)
    manifest.layers[""].settings |= settings
    container.write(path, manifest, torch.cat(parts))
    with pytest.raises(ValueError, match=message):
        cl.load(path, nn.Linear(8, 8))
