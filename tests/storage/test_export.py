import sys

import onnx
import onnxruntime
import pytest
import torch
from models import convnet, images, snapshot, trained_convnet
from safetensors.torch import load_file
from torch import nn

import compresslib as cl
from compresslib.storage.dense_export import export_dense


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def run(path, *inputs):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def agrees(path, model, *inputs, tolerance=1e-3):
    with torch.no_grad():
        expected = model.eval()(*inputs)
    atol = tolerance * float(expected.abs().max())
    torch.testing.assert_close(run(path, *inputs), expected, rtol=0, atol=atol)


def test_codes_stay_integers_and_the_batch_is_free(path):
    small = cl.compress(nn.Linear(512, 512), method=cl.PQ(4, 256))
    cl.export_onnx(small, torch.randn(1, 512), path)
    agrees(path, small, torch.randn(5, 512))
    largest = max(onnx.load(path).graph.initializer, key=lambda tensor: len(tensor.raw_data))
    assert (largest.data_type, largest.dims) == (onnx.TensorProto.UINT8, [512, 128])
    assert path.stat().st_size < 72 << 10
    assert b"site-packages" not in path.read_bytes()


def test_every_width_of_code(path):
    shapes = (1, 2), (1, 3), (1, 16), (3, 8), (1, 32), (4, 300)
    model = nn.Sequential(*(cl.nn.CodebookLinear(67, 67, block=b, centroids=c) for b, c in shapes))
    cl.export_onnx(model, torch.randn(2, 3, 67), path)
    agrees(path, model, torch.randn(4, 3, 67))
    tensors = {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}
    sizes = [len(tensors[f"{i}.weight.codes"].raw_data) // 67 for i in range(6)]
    assert sizes == [9, 17, 34, 12, 67, 34]


@pytest.mark.parametrize("frozen", [False, True])
def test_binary_layers(frozen, path):
    model = cl.binarize(trained_convnet(), rules={"3": cl.Binary(activations=True)})
    cl.export_onnx(cl.freeze(model) if frozen else model, images(1, 2)[0], path)
    agrees(path, model, images(1, 3)[0])
    assert path.stat().st_size < 12 << 10


def test_a_model_in_training_is_exported_in_eval_mode_and_is_untouched(path):
    rules = {"0": cl.Dense(torch.float16), "3": cl.PQ(9, 16), "8": cl.Shared(4)}
    small = cl.compress(trained_convnet(), rules=rules).train()
    before = snapshot(small.to(memory_format=torch.channels_last))
    cl.export_onnx(small, images(1, 2)[0], path)
    assert snapshot(small) == before
    agrees(path, small, images(1, 3)[0])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.idle = nn.Embedding(500, 32), nn.Linear(64, 64)
        self.block = nn.TransformerEncoderLayer(32, 2, 256, batch_first=True)
        self.mix = self.again = nn.Linear(32, 32)

    def forward(self, tokens, shift):
        return self.again(self.mix(self.block(self.words(tokens) + shift)))


def test_keywords_shared_layers_and_weights_that_a_parent_reads(path):
    rules = {"words": cl.Dense(torch.float16)}
    small = cl.compress(Attending(), method=cl.Shared(4), rules=rules)
    example = {"tokens": torch.randint(500, (2, 7)), "shift": torch.randn(2, 1, 32)}
    cl.export_onnx(small, example, path)
    agrees(path, small, torch.randint(500, (3, 7)), torch.randn(3, 1, 32))
    tensors = {tensor.name: len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer}
    assert sum(name.endswith("codes") for name in tensors) == 7
    assert max(tensors.values()) == 500 * 32 * 2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(cl.nn.BinaryLinear(8, 8, activations=True) for _ in range(3))

    def forward(self, input):
        return torch.cat([branch(input) for branch in self.branches], 1)


def test_binary_layers_that_take_the_signs_of_one_input(path):
    model = Branching()
    cl.export_onnx(model, torch.randn(2, 8), path)
    agrees(path, model, torch.randn(3, 8))


def test_an_example_of_one_leaves_the_batch_of_attention_free(path):
    small = cl.compress(
        nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), method=cl.Shared(4)
    )
    cl.export_onnx(small, torch.randn(1, 7, 32), path)
    for batch in 1, 3:
        agrees(path, small, torch.randn(batch, 7, 32))


class Looping(Branching):
    def forward(self, input):
        return torch.stack([self.branches[0](row) for row in input])


@pytest.mark.parametrize("batch", [1, 3])
def test_a_batch_that_the_model_builds_in_is_fixed_in_the_file(batch, path):
    model = Looping()
    cl.export_onnx(model, torch.randn(batch, 8), path)
    agrees(path, model, torch.randn(batch, 8))
    with pytest.raises(Exception, match="invalid dimensions"):
        run(path, torch.randn(4, 8))


def test_half_precision(path):
    layer = cl.nn.CodebookLinear(64, 64).half()
    cl.export_onnx(layer, (torch.randn(2, 64).half(),), path)
    agrees(path, layer, torch.randn(3, 64).half(), tolerance=1e-2)


def test_a_failure_leaves_the_previous_file(path, monkeypatch):
    path.write_bytes(b"before")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        cl.export_onnx(cl.nn.CodebookLinear(8, 8), torch.randn(2, 9), path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"onnxscript.*\[onnx\]"):
        cl.export_onnx(cl.nn.CodebookLinear(8, 8), torch.randn(2, 8), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"before"]


def tied():
    model = Attending()
    model.head, model.empty = nn.Linear(32, 500), nn.BatchNorm1d(3, affine=False)
    model.head.weight = model.words.weight
    return model


@pytest.mark.parametrize("build", [convnet, tied, lambda: nn.Conv2d(8, 32, 3)])
@pytest.mark.parametrize("make", [lambda m: cl.compress(m, method=cl.Shared(3)), cl.binarize])
def test_the_dense_file_loads_into_the_original_model(build, make, tmp_path):
    small = make(build().to(memory_format=torch.channels_last))
    cl.save(small, tmp_path / "small")
    export_dense(tmp_path / "small", tmp_path / "dense")
    state = load_file(tmp_path / "dense")
    build().load_state_dict(state)
    torch.testing.assert_close(state, cl.decompress(small).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [cl.nn.CodebookLinear, cl.nn.BinaryLinear])
@pytest.mark.parametrize("step", [1, -1])
def test_a_bias_tied_across_a_compressed_and_a_dense_layer(kind, step, tmp_path):
    layer, dense = kind(8, 8), nn.Linear(8, 8)
    dense.bias = layer.bias
    cl.save(small := nn.Sequential(*[layer, layer, dense][::step]), tmp_path / "small")
    export_dense(tmp_path / "small", tmp_path / "dense")
    expected = cl.decompress(small).state_dict()
    torch.testing.assert_close(load_file(tmp_path / "dense"), expected, rtol=0, atol=0)


def test_a_dense_file_cannot_take_signs(tmp_path):
    cl.save(cl.nn.BinaryLinear(8, 8, activations=True), tmp_path / "small")
    with pytest.raises(ValueError, match="export to ONNX"):
        export_dense(tmp_path / "small", tmp_path / "dense")
