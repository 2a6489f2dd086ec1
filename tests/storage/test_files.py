import copy
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import convnet, images, mlp, snapshot, trained_convnet
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import compresslib as cl
from compresslib.storage import bits, container

TESTS = Path(__file__).parent.parent


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def small(path):
    model = cl.compress(trained_convnet(), images(), ratio=7)
    cl.save(model, path)
    return model


def refused(path, skeleton, message):
    before = snapshot(skeleton)
    with pytest.raises(ValueError, match=message):
        cl.load(path, skeleton)
    assert snapshot(skeleton) == before


@given(width=st.integers(1, 15), count=st.integers(0, 100))
def test_bits_round_trip(width, count):
    values = torch.randint(1 << width, (count,), dtype=torch.int32)
    packed = bits.pack(values, width)
    assert len(packed) == (count * width + 7) // 8
    assert torch.equal(bits.unpack(packed, count, width).int(), values)


def test_identical_outputs_in_a_new_process(small, path):
    inputs = images(1)[0]
    torch.save((inputs, small(inputs), small.state_dict()), path.with_suffix(".pt"))
    script = """
import sys, torch, compresslib as cl
sys.path.append(sys.argv[1])
from models import convnet
inputs, outputs, state = torch.load(sys.argv[3])
loaded = cl.load(sys.argv[2], convnet())
torch.testing.assert_close((loaded(inputs), loaded.state_dict()), (outputs, state), rtol=0, atol=0)
"""
    arguments = [sys.executable, "-c", script, TESTS, path, path.with_suffix(".pt")]
    assert subprocess.run(arguments, cwd=TESTS.parent).returncode == 0


def test_a_meta_skeleton_gives_the_same_report_and_file(small, path):
    with torch.device("meta"):
        skeleton = convnet()
    loaded, written = cl.load(path, skeleton), path.read_bytes()
    assert cl.report(loaded) == cl.report(small)
    cl.save(loaded, path)
    assert path.read_bytes() == written


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_unfrozen_and_cast_models_are_saved_losslessly(small, path, dtype):
    for parameter in small.parameters():
        parameter.data += 1e-3 * torch.randn_like(parameter)
    small.to(dtype, memory_format=torch.channels_last)
    cl.save(small, path)
    loaded, inputs = cl.load(path, convnet()), images(1)[0].to(dtype)
    assert snapshot(loaded)[0] == snapshot(small)[0]
    assert torch.equal(loaded(inputs), small(inputs))


def test_ties_and_odd_buffers_survive(path):
    def build():
        model = nn.ModuleDict(
            {"a": nn.Linear(64, 64), "words": nn.Embedding(9, 4), "head": nn.Linear(4, 9)}
        )
        model["again"], model.head.weight = model.a, model.words.weight
        model.register_buffer("flags", torch.rand(3) > 0.5)
        model.register_buffer("nothing", torch.empty(0, 2))
        return model

    small = cl.compress(build(), method=cl.PQ(4, 5))
    cl.save(small, path)
    loaded = cl.load(path, build().to("meta"))
    assert loaded.again is loaded.a
    assert loaded.head.codes is loaded.words.codes
    assert snapshot(loaded)[0] == snapshot(small)[0]


def test_aliases_in_plain_containers_follow_the_swap(path):
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.gain = (
                nn.Linear(64, 64),
                nn.Linear(64, 64),
                nn.Parameter(torch.randn(64)),
            )
            self.steps, self.extras = [self.a], {"last": (self.b, self.gain)}

        def forward(self, x):
            return self.extras["last"][0](self.steps[0](x)) * self.extras["last"][1]

    small, inputs = cl.compress(Listed()), torch.randn(3, 64)
    cl.save(small, path)
    assert torch.equal(cl.load(path, Listed())(inputs), small(inputs))


def test_each_module_saved_in_eval_mode_comes_back_in_it(small, path):
    small.train()[1].eval()
    cl.save(small, path)
    assert [m.training for m in cl.load(path, convnet()).modules()] == [
        m.training for m in small.modules()
    ]
    assert not any(m.training for m in cl.load(path, convnet().eval()).modules())


def test_skeletons_that_would_compute_something_else(path):
    class Scaled(nn.Linear):
        gain = 2

    cl.save(mlp(8, 8, 8), path)
    tied = mlp(8, 8, 8)
    tied[2].weight = tied[0].weight
    refused(path, tied, "tied in the model")
    cl.save(cl.nn.CodebookLinear(8, 8), path)
    refused(path, Scaled(8, 8), "behaviour would be lost")


def test_a_bare_layer_and_its_payload(path):
    layer = cl.nn.CodebookLinear(1024, 1024, bias=False, block=1, centroids=8)
    cl.save(layer, path)
    assert 384 << 10 < path.stat().st_size < 387 << 10
    assert torch.equal(cl.load(path, nn.Linear(1024, 1024, bias=False)).weight, layer.weight)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"compresslib": "4"}


def test_eight_shared_values_take_at_most_three_bits_a_weight(path):
    linear = nn.Linear(1024, 1024, bias=False)
    nn.init.normal_(linear.weight)
    cl.save(cl.compress(linear, method=cl.Shared(3)), path)
    assert path.stat().st_size < 384 << 10


def test_the_largest_codebook(path):
    layer = cl.nn.CodebookLinear(512, 512, block=1, centroids=32768)
    for power in 1, 6:  # packed, then coded
        layer.set_indices((32767.9 - 32767 * torch.rand(512, 512) ** power).int())
        cl.save(layer, path)
        assert torch.equal(cl.load(path, nn.Linear(512, 512)).indices(), layer.indices())


def test_a_version_1_file_opens():
    loaded = cl.load(TESTS / "storage/version-1.safetensors", convnet())
    expected = load_file(TESTS / "storage/version-1-outputs.safetensors")
    torch.testing.assert_close(
        loaded(expected["inputs"]), expected["outputs"], rtol=1e-4, atol=1e-4
    )


def test_damaged_and_foreign_files(small, path):
    whole, tensors = path.read_bytes(), {k: v.clone() for k, v in load_file(path).items()}
    for length in 0, 5, 100, len(whole) - 1:
        path.write_bytes(whole[:length])
        refused(path, convnet(), "truncated")
    for place in range(300, len(whole), 499):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        refused(path, convnet(), "checksum")
    save_file(tensors, path, {"compresslib": "2"})
    refused(path, convnet(), "version '2'")
    save_file(convnet().state_dict(), path)
    refused(path, convnet(), "did not write it")


def test_another_architecture(small, path):
    refused(path, convnet(classes=11), "'out_features': 11")
    refused(path, mlp(4, 4), "does not fit")
    strided = convnet()
    strided[3].stride = (1, 1)
    refused(path, strided, "stride")
    refused(path, convnet().append(nn.PReLU()), r"only in the model, such as '9\.weight'")
    with pytest.raises(ValueError, match="pass the model"):
        cl.load(path)


def test_a_stray_code_and_a_huge_shape(path):
    cl.save(cl.nn.CodebookLinear(8, 8, bias=False, centroids=5), path)
    manifest, parts = container.read(path)
    container.write(path, manifest, torch.full_like(torch.cat(parts), 255))
    refused(path, nn.Linear(8, 8, bias=False), "code beyond its codebook")
    manifest.tensors[0].shape = [1 << 40, 4]
    container.write(path, manifest, torch.cat(parts))
    refused(path, nn.Linear(8, 8, bias=False), "shapes need")


def test_a_file_cannot_name_code_to_import(small, path):
    manifest, parts = container.read(path)
    for library, name in ("os", "system"), ("timm", "local-dir:."):
        manifest.notes[""].model["architecture"] = {"library": library, "name": name, "classes": 1}
        container.write(path, manifest, torch.cat(parts))
        with pytest.raises(ValueError, match="pass the model"):
            cl.load(path)


def test_a_timm_model_is_named_unless_it_was_changed(path):
    timm = pytest.importorskip("timm")
    model, inputs = (
        timm.create_model("test_resnet", num_classes=7).eval(),
        torch.randn(1, 3, 32, 32),
    )
    model.pretrained_cfg["crop_pct"] = 0.5
    small = cl.compress(model, method=cl.PQ(4, 16))
    cl.save(small, path)
    assert torch.equal(cl.load(path)(inputs), small(inputs))
    assert cl.load(path).pretrained_cfg["crop_pct"] == 0.5
    model.act1 = nn.GELU()
    cl.save(cl.compress(model, method=cl.PQ(4, 16)), path)
    with pytest.raises(ValueError, match="does not name an architecture"):
        cl.load(path)


def test_a_full_disk_leaves_the_previous_file(small, path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        cl.save(copy.deepcopy(small).double(), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_skeletons_hooks_still_run(small, path):
    skeleton, batch = convnet(), images(1)[0]
    handle = skeleton[8].register_forward_hook(lambda layer, inputs, output: -output)
    loaded = cl.load(path, skeleton)
    assert isinstance(loaded[8], cl.nn.CodebookLinear)
    assert torch.equal(loaded(batch), -small(batch))
    handle.remove()
    assert torch.equal(loaded(batch), small(batch))


def test_saving_and_loading_while_meta_is_the_default_device(small, path):
    written = path.read_bytes()
    with torch.device("meta"):
        loaded = cl.load(path, convnet())
        cl.save(loaded, path)
        with pytest.raises(ValueError, match=r"'0\.weight' is on the meta device"):
            cl.save(convnet(), path)
        assert torch.empty(1).is_meta
    assert snapshot(loaded)[0] == snapshot(small)[0] and path.read_bytes() == written


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_that_raises_leaves_the_skeleton_as_it_was(small, path, when):
    def refuse(*_):
        raise ValueError("not today")

    skeleton = convnet()
    skeleton.steps = list(skeleton)
    getattr(skeleton[4], f"register_load_state_dict_{when}_hook")(refuse)
    tensors = skeleton.state_dict(keep_vars=True)
    refused(path, skeleton, "not today")
    assert all(t is tensors[name] for name, t in skeleton.state_dict(keep_vars=True).items())
    assert skeleton.steps == list(skeleton)


def compiled(model):
    return torch.compile(model, backend="eager")


def test_compiling_leaves_no_trace_in_a_file(small, path):
    written, batch = path.read_bytes(), images(1)[0]
    partly = copy.deepcopy(small)
    partly[1], partly[3] = compiled(partly[1]), compiled(partly[3])
    for model in compiled(small), partly:
        cl.save(model, path)
        assert path.read_bytes() == written and cl.report(model) == cl.report(small)
    loaded = cl.load(path, compiled(convnet()))
    assert torch.equal(loaded(batch), small(batch)) and cl.report(loaded) == cl.report(small)
    with pytest.raises(ValueError, match="compile it after loading"):
        cl.load(path, partly)


def test_a_file_with_the_names_of_a_compiled_model_opens(small, path):
    manifest, parts = container.read(path)
    wrapped = manifest.renamed(lambda name: f"_orig_mod.{name}".rstrip("."))
    container.write(path, wrapped, torch.cat(parts))
    for skeleton in convnet(), compiled(convnet()):
        assert cl.report(cl.load(path, skeleton)) == cl.report(small)
