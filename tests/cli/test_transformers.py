import json
import os
import random
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from pretrained import WORDS, tiny, tokenizer
from safetensors.torch import load_file

import compresslib as cl
from compresslib.cli.images import Preprocessing
from compresslib.cli.pretrained import image_facts
from compresslib.cli.text import read_text, token_chunks

COMPRESS = "compress model --ratio 3 -o small.safetensors"
EVALUATE = "evaluate small.safetensors --model model"


def text_model(name="GPT2LMHeadModel"):
    (model := tiny(name)).save_pretrained("model")
    tokenizer(marks_ends="CausalLM" not in name and "GPT" not in name).save_pretrained("model")
    for seed, file in enumerate(("train.txt", "test.txt")):
        Path(file).write_text(" ".join(random.Random(seed).choices(WORDS, k=400)))
    return model


def vision_model(name, processor):
    (model := tiny(name)).save_pretrained("model")
    processor.save_pretrained("model")
    for index in range(12):
        folder = Path("photos", ("red", "green", "blue")[index % 3])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(256, (20 + index, 24, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / f"{index}.png")
    return model


def test_a_language_model(command):
    dense = text_model()
    both = json.loads(command(f"{COMPRESS} --data train.txt --val test.txt --chunks 10 --json"))
    assert both["samples"] == 10
    assert both["ratio"] >= 3
    assert json.loads(command("inspect small.safetensors --json"))["layers"] == both["layers"]

    small = cl.load("small.safetensors")
    rows = torch.tensor(tokenizer()(Path("test.txt").read_text()).input_ids[:320]).view(10, 32)
    with torch.no_grad():
        expected = [float(model(rows, labels=rows).loss.exp()) for model in (dense, small)]
    assert both["perplexity"]["tokens"] == 10 * 31
    assert [both["perplexity"][key] for key in ("dense", "small")] == pytest.approx(expected)
    assert "Perplexity" in command(f"{EVALUATE} --data test.txt --tokens 16")

    alone = "evaluate small.safetensors --data test.txt --chunks 10 --json"
    assert "pass --tokenizer" in command(alone, 2)
    found = json.loads(command(f"{alone} --tokenizer model"))["perplexity"]
    assert (found["dense"], found["small"]) == (None, pytest.approx(expected[1]))

    small.transformer.ln_f.weight.data *= 3
    cl.save(small, "small.safetensors")
    before = json.loads(command(f"{EVALUATE} --data test.txt --json"))["kl"]
    line = "distill small.safetensors --model model --data train.txt --val test.txt --lr 0.02"
    assert json.loads(command(f"{line} --json -o better.st"))["comparison"]["kl"] < 0.8 * before


def test_a_language_model_is_exported(command):
    text_model()
    command(f"{COMPRESS} --data train.txt")
    small, rows = cl.load("small.safetensors"), torch.randint(64, (3, 11))
    command("export small.safetensors -o small.onnx")
    inputs = {"input_ids": rows.numpy(), "attention_mask": torch.ones_like(rows).numpy()}
    (logits,) = onnxruntime.InferenceSession("small.onnx").run(None, inputs)
    torch.testing.assert_close(torch.tensor(logits), small(rows).logits, rtol=1e-3, atol=1e-3)
    command("export small.safetensors -o dense.safetensors")
    tiny("GPT2LMHeadModel").load_state_dict(load_file("dense.safetensors"))


@pytest.mark.parametrize("name", ["BertForMaskedLM", "RobertaModel", "T5ForConditionalGeneration"])
def test_other_text_models_are_compared_by_their_outputs(command, name):
    text_model(name)
    command(f"{COMPRESS} --data train.txt")
    result = json.loads(command(f"{EVALUATE} --data test.txt --json"))
    assert "perplexity" not in result
    assert 0 < result["relative_error"] < 0.5
    assert "pass --model" in command("evaluate small.safetensors --data test.txt", 2)


def test_a_classifier_brings_its_preprocessing_and_classes(command):
    vision_model("ViTForImageClassification", transformers.ViTImageProcessor(size=16))
    command(f"{COMPRESS} --data photos")
    small = cl.load("small.safetensors")
    small.classifier.bias.data[0] = 100
    cl.save(small, "small.safetensors")
    for folder in "green", "blue":
        Path("photos", folder).rename(folder)
    assert json.loads(command("evaluate small.safetensors --data photos --json"))["small_top1"] == 1

    command("distill small.safetensors --model model --data photos --epochs 1 -o better.st")
    command("export small.safetensors -o small.onnx")
    assert onnxruntime.InferenceSession("small.onnx").get_inputs()[0].shape[1:] == [3, 16, 16]
    assert "does not apply" in command(f"{COMPRESS} --tokens 16", 2)


@pytest.mark.parametrize("name", ["Dinov2Model", "DetrForObjectDetection"])
def test_vision_models_without_classes(command, name):
    size = {"shortest_edge": 32, "longest_edge": 64}
    vision_model(name, transformers.DetrImageProcessor(size=size))
    command(f"{COMPRESS} --data photos")
    result = json.loads(command(f"{EVALUATE} --data photos --json"))
    assert (result["samples"], result["small_top1"]) == (12, None)
    assert "no classifier" in command(f"{EVALUATE} --data photos --max-drop 1", 2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 24, "width": 32}}),
        ("ViT", {"size": 24, "do_normalize": False, "do_rescale": False}),
        ("Bit", {"size": {"shortest_edge": 32}, "crop_size": 24}),
        ("DeiT", {"size": 32, "crop_size": 24}),
        ("ConvNext", {"size": {"shortest_edge": 28}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("MobileViT", {"size": {"shortest_edge": 32}, "crop_size": 24}),
        ("EfficientNet", {"size": 24, "include_top": True, "rescale_offset": True}),
    ],
)
def test_images_are_prepared_as_by_the_processor(tmp_path, capsys, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    image = Image.fromarray(torch.randint(256, (64, 96, 3), dtype=torch.uint8).numpy())
    ours = Preprocessing(**image_facts(str(tmp_path))["preprocessing"])(image)
    theirs = processor(image, return_tensors="pt").pixel_values[0].float()
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().mean() < 0.02 * theirs.std()
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "message"), [("Levit", "not quite"), ("Swin2SR", "no set size")])
def test_a_processor_that_cannot_be_followed_gets_a_warning(tmp_path, capsys, kind, message):
    getattr(transformers, f"{kind}ImageProcessor")().save_pretrained(tmp_path)
    image_facts(str(tmp_path))
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_save_it(tmp_path, encoding):
    (path := tmp_path / "a.txt").write_bytes("\r\n".join(WORDS[:45]).encode(encoding))
    chunks = token_chunks(path, tokenizer(marks_ends=True), 22, 5, None)
    assert chunks.tolist() == [[2, *range(4, 24), 3], [2, *range(24, 44), 3]]
    assert token_chunks(path, tokenizer(), 512, 5, 0).tolist() == [list(range(4, 49))]


def test_text_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"one\r\ntwo\r")
    os.close(writer)
    assert read_text(Path(f"/dev/fd/{reader}")) == "one\ntwo\n"
    os.close(reader)


def test_a_sample_is_seeded_and_spans_a_long_text(tmp_path):
    (path := tmp_path / "a.txt").write_text(" ".join(word for word in WORDS for _ in range(999)))
    first, again, other = (token_chunks(path, tokenizer(), 16, 20, seed) for seed in (0, 0, 1))
    assert first.shape == (20, 16)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first.max() > 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b"\xef\xbb\xbf\r\n", "holds no text"),
        (b"w1 w2", "too short"),
        ("café au lait".encode("cp1252"), "not UTF-8"),
        ("w1 w2".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_text_gets_a_message(command, content, message):
    text_model()
    Path("train.txt").write_bytes(content)
    assert message in command(f"{COMPRESS} --data train.txt", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data model", "takes a text file"),
        ("--data train.txt --tokens 33", "at most 32"),
        ("--data train.txt --val train.txt", "share text"),
        ("--val test.txt --max-drop 1", "takes text"),
        ("--image-size 16", "does not apply"),
    ],
)
def test_bad_options_get_a_message(command, options, message):
    text_model()
    assert message in command(f"{COMPRESS} {options}", 2)


def test_a_missing_or_wrong_tokenizer(command):
    text_model()
    tiny("GPT2LMHeadModel", vocab_size=32).save_pretrained("model")
    assert "fails on the tokens" in command(f"{COMPRESS} --data train.txt", 2)
    for file in Path("model").glob("tokenizer*"):
        file.unlink()
    assert "cannot open the tokenizer" in command(f"{COMPRESS} --data train.txt", 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, "no 'mine' model"),
        ({"architectures": ["pipeline"]}, "has no model"),
        ({"_attn_implementation_internal": "someone/kernel"}, "other code"),
        ({"quantization_config": {"quant_method": "gptq"}}, "other code"),
    ],
)
def test_a_folder_cannot_choose_code(command, changes, message):
    text_model()
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert message in command(COMPRESS, 2)


def test_the_extra_is_named(command, monkeypatch):
    text_model()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "[transformers]" in command(COMPRESS, 2)
