"""Feeds damaged input to the Huffman decoder or to the loader.

As a script it runs under AddressSanitizer, with caps on memory and on the time of each case. Each
case follows from its seed, which a failure prints. The tests run the first few hundred plainly.
"""

import argparse
import copy
import functools
import hashlib
import importlib.util
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).parent.parent.resolve()
CASE_SECONDS = 20  # of processor time
SANITIZER = "detect_leaks=0:hard_rss_limit_mb=3072:max_allocation_size_mb=256:handle_abort=1"
ODD_VALUES = [
    *(0, 1, 2, 3, 7, 8, 9, 15, 16, 255, 1024, 32768, -1, 1 << 31, 1 << 40, 1 << 63, 10**30),
    *(None, True, False, 0.5, float("nan"), "", ".", "0", "weight", "scales", "same", "\ud800"),
    *("float16", "float64", "int64", "bool", "complex64", "qint8", "bits8", "float8_e5m2", "nn"),
    *("Linear", "Conv2d", "binary", "codebook", [], [0], [1 << 40, 4], [[]], {}, {"device": "cpu"}),
    {"architecture": {"library": "timm", "name": "resnet18", "classes": 1 << 40}},
    {"bias": "float16"},
]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        # Tables and offsets come first.
        place = rng.randrange(min(len(data), rng.choice([64, 1 << 30])) + 1)
        end = place + rng.choice([1, 1, 4, 8, 64])
        match rng.randrange(8):
            case 0:
                del data[place : rng.choice([end, None])]
            case 1:
                data[place:place] = rng.randbytes(end - place)
            case 2:
                data[place:end] = bytes([rng.choice([0, 255])]) * len(data[place:end])
            case 3:
                data[place:end] = rng.randbytes(len(data[place:end]))
            case _ if data:
                data[place - 1] ^= 1 << rng.randrange(8)
    return bytes(data)


def decoder_case(seed, _folder):
    """Whatever the decoder accepts must be exactly what the encoder writes for its result."""
    from compresslib.storage.huffman import coding

    rng, generator = random.Random(seed), np.random.default_rng(seed)
    bits = rng.choice([1, 2, 3, 4, 8, rng.randint(1, 15)])
    group, count = rng.choice([1, rng.randint(1, 15 // bits)]), int(2 ** rng.uniform(0, 14)) - 1
    values = (generator.random(count) ** rng.choice([1, 3, 30]) * (1 << bits)).astype(np.uint16)
    counts = coding.count_symbols(values, bits, group)
    if rng.random() < 0.3:  # a table that suits other data, with the longest codes in use
        counts = (2 ** generator.uniform(0, 40, len(counts))).astype(np.uint64) * (counts > 0)
    lengths = coding.code_lengths(counts)
    stream = coding.encode(values, bits, group, lengths)
    assert np.array_equal(coding.decode(stream, bits, group, lengths, count), values)

    def array(data):  # in an allocation of its own, whose ends the sanitizer guards
        return np.frombuffer(data, np.uint8).copy()

    match rng.randrange(8):
        case 0:
            lengths = array(damaged(lengths.tobytes(), rng))
        case 1:
            lengths = generator.permutation(lengths)
        case 2:
            count = max(0, rng.choice([count - 1, count + 1, 2 * count, count // 2, 1 << 40]))
        case 3:
            bits, group = rng.choice([(group, bits), (bits * group, 1), (0, 1), (bits, 1 << 30)])
        case _:
            stream = array(damaged(stream.tobytes(), rng))
    try:
        values = coding.decode(stream, bits, group, lengths, count)
    except ValueError:
        return "refused"
    assert np.array_equal(coding.encode(values, bits, group, lengths), stream)
    return "read"


def sealed(version, manifest, payload):
    """A file with a valid checksum, whatever it holds."""
    header, start = {"__metadata__": {"compresslib": str(version)}}, 0
    for name, size in ("checksum", 32), ("manifest", len(manifest)), ("payload", len(payload)):
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}
        start += size
    head = (288).to_bytes(8, "little") + json.dumps(header).replace(" ", "").encode().ljust(288)
    checksum = hashlib.sha256((head if version > 2 else b"") + manifest + payload).digest()
    return head + checksum + manifest + payload


def _slots(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _slots(tree[key])


def edited(manifest, rng):
    tree = json.loads(zlib.decompress(manifest))
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        slots = list(_slots(tree))
        (parent, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
        match rng.randrange(8), parent[key]:
            case 0, _:
                del parent[key]
            case 1, _:
                parent[key] = copy.deepcopy(other[other_key])
            case 2, value if isinstance(parent, list):
                parent.insert(rng.randint(0, len(parent)), copy.deepcopy(value))
            case 2, _:
                parent[str(rng.choice([other_key, f"{key}.x", ""]))] = parent.pop(key)
            case 3 | 4, bool(value):
                parent[key] = not value
            case 3 | 4, int(value):
                parent[key] = rng.choice([value - 1, value + 1, 2 * value, value // 2])
            case _:
                parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return zlib.compress(json.dumps(tree).encode())


def _state(model):
    modules = [(module, module.training, [*vars(module)]) for module in model.modules()]
    return modules, [(id(t), t._version) for t in model.state_dict(keep_vars=True).values()]


def _check_read(data, model):
    """The model holds what the reference reader finds, and its kernels keep within bounds."""
    import reference_reader
    import samples
    import torch

    manifest, tensors = reference_reader.read(data)
    state = model.state_dict()
    for name in manifest["layers"]:
        if (layer := model.get_submodule(name)).coding:
            state[f"{name}.{layer.coding.name}".lstrip(".")] = layer.indices().long()
    assert state.keys() == tensors.keys()
    for name, tensor in state.items():
        ours, theirs = (t.flatten().clone().view(torch.uint8) for t in (tensor, tensors[name]))
        assert torch.equal(ours, theirs), name
    if {t.dtype for t in state.values()} <= {torch.float32, torch.int64}:
        model.eval()(samples.input_for(model))


@functools.cache
def _samples():
    from samples import SKELETONS

    return [(path.read_bytes(), build) for path, build in SKELETONS.items()]


def loader_case(seed, folder):
    """Plain damage is always refused. With the checksum made good, what is read is read right."""
    import reference_reader

    import compresslib as cl
    from compresslib.pipeline.report import report_of
    from compresslib.storage import container
    from compresslib.storage.dense_export import export_dense

    rng, path = random.Random(seed), Path(folder, "file")
    original, build = rng.choice(_samples())
    _, version, parts = reference_reader.split(original)
    manifest, payload, kind = parts["manifest"], parts["payload"], rng.randrange(10)
    if kind < 2:
        data = damaged(original, rng)
    elif kind == 2:
        data = sealed(rng.choice([version, 1, 2, 3, 4]), damaged(manifest, rng), payload)
    elif kind < 6:
        start = rng.randrange(len(payload))
        data = sealed(version, manifest, payload[:start] + damaged(payload[start:], rng))
    else:
        data = sealed(version, edited(manifest, rng), payload)
    path.write_bytes(data)

    try:
        found = container.read(path)[0]
        report_of(found).to_dict()
        if rng.random() < 0.3:  # as the export command does, with no model to hold the file to
            export_dense(path, path.with_name("dense"))
        if "architecture" in found.facts:
            cl.load(path)
    except ValueError:
        pass
    skeleton = build()
    before = _state(skeleton)
    try:
        model = cl.load(path, skeleton)
    except ValueError:
        assert _state(skeleton) == before
        return "refused"
    # Before version 3, the header's spaces were outside the checksum.
    assert kind >= 2 or data == original or (version < 3 and data[296:] == original[296:])
    _check_read(data, model)
    cl.report(cl.freeze(model))
    return "read"


CASES = {"decoder": decoder_case, "loader": loader_case}


def restart_under_sanitizer(build):
    subprocess.run(["cmake", "--build", build, "--target", "coding_sanitized"], check=True)
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": SANITIZER,
        "PYTHONPATH": str(ROOT),
    }
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=CASES)
    parser.add_argument("--seconds", type=float, default=600, help="of processor time")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--build", type=Path, default=ROOT / "build/native")
    given = parser.parse_args()
    if os.environ.get("ASAN_OPTIONS") != SANITIZER:
        restart_under_sanitizer(given.build)
    name = "compresslib._lib.coding"
    spec = importlib.util.spec_from_file_location(name, given.build / "coding_sanitized.so")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    sys.modules["compresslib._lib"] = SimpleNamespace(coding=sys.modules[name])
    from compresslib.storage import huffman

    assert huffman.coding is sys.modules[name]
    warnings.simplefilter("ignore")
    outcomes, seed, end = Counter(), given.seed, time.process_time() + given.seconds
    with tempfile.TemporaryDirectory() as folder, Path(given.build, "fuzz-seed").open("wb") as last:
        while time.process_time() < end:
            os.pwrite(last.fileno(), b"%20d\n" % seed, 0)  # for a crash, which prints no seed
            signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)  # whose signal ends the process
            try:
                outcomes[CASES[given.target](seed, folder)] += 1
            except Exception:
                print(f"Seed {seed} failed:\n{traceback.format_exc(-3)}", flush=True)
                outcomes["failed"] += 1
            seed += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{given.target}: {seed - given.seed} cases, {dict(outcomes)}")
    sys.exit(bool(outcomes["failed"]))


if __name__ == "__main__":
    main()
