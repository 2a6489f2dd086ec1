"""Models that `load` rebuilds from the file alone."""

import json
import socket

import pytest
import timm
import torch
import torchvision
import transformers
from pretrained import SETTINGS, tiny
from torch import nn

import compresslib as cl
from compresslib.nn.notes import annotate
from compresslib.storage import container
from compresslib.storage.architectures import build, identify
from compresslib.storage.describe import describe


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*arguments):
        pytest.fail(f"asked for the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "small.safetensors"


def saved(model, path):
    cl.save(small := cl.compress(model, method=cl.PQ(4, 16)), path)
    return small


@torch.no_grad()
def output_of(model):
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        return model(torch.randn(2, 3, 16, 16, dtype=model.dtype))[0]
    if model.main_input_name == "input_values":
        return model(torch.randn(2, 400))[0]
    rows = torch.randint(4, 64, (2, 9))
    return model(rows, **{"decoder_input_ids": rows} if model.config.is_encoder_decoder else {})[0]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_transformers_model_is_rebuilt(path, name):
    small, state = saved(tiny(name), path), torch.get_rng_state()
    loaded = cl.load(path)
    assert torch.equal(state, torch.get_rng_state())
    assert type(loaded) is type(small)
    assert loaded.config.id2label == small.config.id2label
    assert torch.equal(output_of(loaded), output_of(small))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("cast", ["by loading", "afterwards"])
def test_dtype_attention_and_generation_are_as_saved(path, tmp_path, attention, cast):
    """Casting afterwards rounds the rotary frequencies too, which no state dict holds."""
    tiny("LlamaForCausalLM").save_pretrained(tmp_path / "private")
    dtype = torch.bfloat16 if cast == "by loading" else torch.float32
    dense = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "private", dtype=dtype, attn_implementation=attention
    )
    dense = dense if cast == "by loading" else dense.bfloat16()
    dense.generation_config.update(max_new_tokens=7, min_new_tokens=7, repetition_penalty=2.0)
    dense.config.note, dense.config.lines = "private", {"/home/private.txt": 3}
    small, loaded, prompt = saved(dense, path), cl.load(path), torch.tensor([[5, 6]])
    assert loaded.config._attn_implementation == attention
    assert torch.equal(output_of(loaded), output_of(small))
    assert loaded.generate(prompt).shape == (1, 9)
    assert torch.equal(loaded.generate(prompt), small.generate(prompt))
    assert "private" not in json.dumps(container.read(path)[0].facts)


def test_changes_after_compressing_are_saved(path):
    small = cl.compress(tiny("LlamaForCausalLM"), method=cl.PQ(4, 16)).bfloat16()
    small.set_attn_implementation("eager")
    small.generation_config.max_new_tokens = 3
    small.generation_config.stop_strings = ["</answer>"]
    size = cl.report(small).file_bytes
    cl.save(small, path)
    loaded = cl.load(path)
    assert path.stat().st_size == size
    assert loaded.generation_config.stop_strings == ["</answer>"]
    assert loaded.config._attn_implementation == "eager"
    assert loaded.generation_config.max_new_tokens == 3
    assert loaded.model.rotary_emb.inv_freq.dtype == torch.bfloat16

    small.generation_config.sequence_bias = {(5, 6): -1.0}  # which JSON cannot hold
    cl.save(small, path)
    with pytest.raises(ValueError, match="does not name"):
        cl.load(path)


@pytest.mark.parametrize("name", SETTINGS)
def test_saving_again_changes_nothing(path, name):
    size = cl.report(small := cl.compress(tiny(name), method=cl.PQ(4, 16))).file_bytes
    cl.save(small, path)
    first = path.read_bytes()
    cl.save(cl.load(path), path)
    assert (len(first), first) == (size, path.read_bytes())


class Mine(transformers.LlamaForCausalLM):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "__class__", Mine),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
        lambda model: setattr(model, "lm_head", nn.Linear(32, 8, bias=False)),
        lambda model: model.model.rotary_emb.inv_freq.mul_(2),
        lambda model: model.model.norm.register_forward_hook(lambda _, __, output: -output),
    ],
)
def test_a_changed_model_is_not_named(change):
    model = tiny("LlamaForCausalLM")
    assert "architecture" in identify(model)
    change(model)
    assert "architecture" not in identify(model)


@pytest.mark.parametrize(
    ("name", "part", "changes", "message"),
    [
        ("LlamaForCausalLM", None, {"name": "pipeline"}, "has no model"),
        ("LlamaForCausalLM", None, {"name": "AutoModel"}, "has no model"),
        ("LlamaForCausalLM", "implementations", {".attn": "someone/kernel"}, "other code"),
        ("LlamaForCausalLM", "config", {"auto_map": {"AutoModel": "a/b--c.D"}}, "other code"),
        ("LlamaForCausalLM", "config", {"quantization_config": {"bits": 4}}, "other code"),
        ("LlamaForCausalLM", "config", {"_attn_implementation": "someone/kernel"}, "other code"),
        ("LlamaForCausalLM", "generation", {"cache_implementation": "quantized"}, "other code"),
        ("LlamaForCausalLM", "config", {"vocab_size": 1 << 40}, "more weights"),
        ("LlamaForCausalLM", "config", {"num_hidden_layers": 1 << 40}, "beyond the limit"),
        ("LlamaForCausalLM", "config", {"num_hidden_layers": 60_000}, "far more tensors"),
        ("LlamaForCausalLM", "config", {"hidden_size": "wide"}, "hidden_size"),
        ("LlamaForCausalLM", "config", {"attention_types": [[["a"], 1 << 40]]}, "beyond the limit"),
        ("BertForMaskedLM", "config", {"max_position_embeddings": 1 << 40}, "more weights"),
        ("ViTForImageClassification", "config", {"num_labels": 1 << 40}, "beyond the limit"),
        ("DetrForObjectDetection", "config", {"backbone": "someone/model"}, "timm model"),
        ("DetrForObjectDetection", "config", {"backbone": "resnet50"}, "fetched"),
    ],
)
def test_a_file_chooses_no_code_download_or_huge_size(path, name, part, changes, message):
    saved(tiny(name), path)
    manifest, parts = container.read(path)
    architecture = manifest.facts["architecture"]
    (architecture[part] if part else architecture).update(changes)
    container.write(path, manifest, torch.cat(parts))
    with pytest.raises(ValueError, match=message):
        cl.load(path)


def test_a_backbone_is_not_fetched(path):
    small = saved(tiny("DetrForObjectDetection"), path)
    manifest, parts = container.read(path)
    manifest.facts["architecture"]["config"]["backbone_config"]["use_pretrained_backbone"] = True
    container.write(path, manifest, torch.cat(parts))
    assert torch.equal(output_of(cl.load(path)), output_of(small))


def test_a_timm_model_is_named_however_it_was_made():
    assert "architecture" in identify(timm.create_model("test_efficientnet"))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.register_forward_hook(lambda _, __, output: -output),
        lambda model: setattr(model, "forward_head", torch.flatten),
    ],
)
def test_a_patched_timm_model_is_not_named(change):
    change(model := timm.create_model("test_resnet"))
    assert "architecture" not in identify(model)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_small_file_cannot_name_a_large_model(library):
    with pytest.raises(ValueError, match="far more weights"):
        build({"architecture": {"library": library, "name": "vgg11", "classes": 3}}, 10, 1000)


def test_a_torchvision_classifier_is_named_unless_it_was_changed(path):
    model, inputs = torchvision.models.squeezenet1_1(num_classes=3), torch.randn(1, 3, 32, 32)
    small = saved(model.eval(), path)
    assert torch.equal(cl.load(path)(inputs), small(inputs))
    model.features[2].stride = 1
    assert "architecture" not in identify(model)


def test_a_detector_keeps_its_settings():
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, min_size=64, box_score_thresh=0.25
    )
    rebuilt = build(json.loads(json.dumps(identify(model))), 0, 0)
    rebuilt.load_state_dict(model.state_dict())
    assert (rebuilt.transform.min_size, rebuilt.roi_heads.score_thresh) == ((64,), 0.25)
    annotate(model).model = identify(model)
    model.roi_heads.score_thresh = 0.5
    assert build(describe(model)[0].facts, 0, 0).roi_heads.score_thresh == 0.5
    model.transform.image_mean = [0.5] * 3
    assert "architecture" not in identify(model)
