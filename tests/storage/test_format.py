"""The committed files, the document's account of them, and what damage does."""

import json
import subprocess
import sys
import zlib
from collections import Counter

import fuzz
import pytest
import reference_reader
import torch
from models import snapshot
from safetensors.torch import load_file
from samples import EACH_KIND, FOLDER, SKELETONS
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import compresslib as cl
from compresslib.nn.swap import with_dense_layers
from compresslib.storage import container


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("file", EACH_KIND)
def test_a_file_of_each_kind_opens(file):
    with torch.device("meta"):
        skeleton = EACH_KIND[file]()
    loaded = cl.load(FOLDER / f"{file}.safetensors", skeleton)
    version, name = file.split("/")
    expected = load_file(FOLDER / f"{version}-outputs.safetensors")
    outputs = loaded(expected[f"{name}.inputs"])
    torch.testing.assert_close(outputs, expected[f"{name}.outputs"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("file", SKELETONS, ids=lambda file: file.stem)
def test_a_reader_written_from_the_document_agrees(file, path):
    loaded = cl.load(file, SKELETONS[file]())
    cl.save(loaded, path)
    for data in file.read_bytes(), path.read_bytes():
        manifest, tensors = reference_reader.read(data)
        tensors |= {
            f"{name}.weight".lstrip("."): reference_reader.weight(manifest, tensors, name)
            for name in manifest["layers"]
        }
        for name, tensor in with_dense_layers(loaded).state_dict().items():
            torch.testing.assert_close(tensors[name].reshape(tensor.shape), tensor)


def test_the_files_cover_every_way_to_store_a_tensor():
    entries = [entry for file in SKELETONS for entry in container.read(file)[0].tensors]
    assert {min(e.group, 2) for e in entries if isinstance(e.stored, int)} == {0, 1, 2}
    assert any(entry.uniform for entry in entries)
    assert any(entry.channels_last for entry in entries)


def test_no_flipped_bit_in_the_header_goes_unnoticed(path):
    whole, skeleton = (FOLDER / "version-3/binary-conv.safetensors").read_bytes(), nn.Linear(1, 1)
    for place in range(8 * 328):
        flipped = bytearray(whole)
        flipped[place // 8] ^= 1 << place % 8
        path.write_bytes(flipped)
        with pytest.raises(ValueError, match=r"damaged|did not write it|format version"):
            cl.load(path, skeleton)
    path.write_bytes(whole[:295] + b"\n" + whole[296:])  # still the same JSON
    with pytest.raises(ValueError, match="checksum"):
        cl.load(path, skeleton)


def codes(manifest):
    return next(entry for entry in manifest["tensors"] if entry["names"] == ["codes"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: codes(m).update(shape=[1 << 20, 1 << 20]), "in only"),
        (lambda m: codes(m).update(shape=[0, 1 << 60]), "beyond the limits"),
        (lambda m: codes(m).update(shape=[-48, -64]), "shape cannot be"),
        (lambda m: codes(m).update(group=4), "no tensor is stored as"),
        (lambda m: codes(m).update(group=3), "cannot decode 'codes'"),
        (lambda m: codes(m).update(names=["bias"]), "same name"),
        (lambda m: m["tensors"][0].update(dtype="load"), "not a dtype"),
        (lambda m: m["tensors"][0].update(uniform=True), "as one value"),
        (lambda m: m["layers"][""].update(centroids=1 << 40), "centroids must be"),
        (lambda m: m["notes"][""].update(precision={"forward": "float16"}), "the model lacks"),
        (lambda m: m.update(padding=" " * (64 << 20)), "under 64 MiB"),
    ],
)
def test_a_false_manifest_with_a_valid_checksum(edit, message, path):
    parts = reference_reader.split((FOLDER / "version-3/shared-linear.safetensors").read_bytes())[2]
    manifest, skeleton = json.loads(zlib.decompress(parts["manifest"])), nn.Linear(64, 48)
    edit(manifest)
    packed = zlib.compress(json.dumps(manifest).encode(), 1)
    path.write_bytes(fuzz.sealed(3, packed, parts["payload"]))
    before = snapshot(skeleton)
    with pytest.raises(ValueError, match=message):
        cl.load(path, skeleton)
    assert snapshot(skeleton) == before


def test_a_newer_version(path):
    path.write_bytes(fuzz.sealed(5, b"", b""))
    with pytest.raises(ValueError, match=r"version '5'.*upgrade"):
        cl.load(path, nn.Linear(1, 1))


def test_a_huge_classifier_is_not_built(path):
    cl.save(nn.Linear(4, 4), path)
    manifest, parts = container.read(path)
    architecture = {"library": "timm", "name": "resnet18", "classes": 1 << 30}
    manifest.notes[""] = cl.nn.notes.Note(model={"architecture": architecture})
    container.write(path, manifest, torch.cat(parts))
    with pytest.raises(ValueError, match="holds no tensor of that size"):
        cl.load(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("target", "cases"), [("decoder", 1500), ("loader", 600)])
def test_seeded_damage(target, cases, tmp_path):
    outcomes = Counter(fuzz.CASES[target](seed, tmp_path) for seed in range(cases))
    assert min(outcomes["read"], outcomes["refused"]) > cases / 20


@pytest.mark.parametrize("method", [cl.PQ(4, 16), cl.Shared(3), cl.Binary()])
def test_a_meta_skeleton_never_holds_a_dense_weight(method, path):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not result.is_meta:
                sizes.append(result.nbytes)
            return result

    sizes = []
    cl.save(cl.compress(nn.Linear(1024, 2048), method=method), path)
    with Watch():
        loaded = cl.load(path, nn.Linear(1024, 2048, device="meta"))
    assert 0 < max(sizes) <= loaded.weight.nbytes / 2


def test_the_first_load_imports_nothing():
    """Some operations on meta tensors import torch's compiler, which takes a second."""
    script = """
import sys, torch, compresslib as cl
skeletons = [torch.nn.Linear(32, 16), torch.nn.Conv2d(6, 4, 3, groups=2)]
before = set(sys.modules)
for name, skeleton in zip(("shared-exact-linear", "binary-conv"), skeletons):
    cl.load(f"{sys.argv[1]}/version-3/{name}.safetensors", skeleton)
assert not {"sympy", "torch._dynamo"} & (set(sys.modules) - before)
"""
    assert subprocess.run([sys.executable, "-c", script, FOLDER], cwd=fuzz.ROOT).returncode == 0


def test_a_kill_during_save_leaves_the_previous_file(path):
    cl.save(nn.Linear(4, 4), path)
    before = path.read_bytes()
    # Past this limit on a file's size, the kernel ends the process in the middle of its write.
    script = """
import resource, signal, sys, torch, compresslib as cl
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
cl.save(torch.nn.Linear(512, 512), sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, path], cwd=fuzz.ROOT).returncode < 0
    assert [file.stat().st_size for file in path.parent.glob(".*")] == [100_000]
    assert path.read_bytes() == before
