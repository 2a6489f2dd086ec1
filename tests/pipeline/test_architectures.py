"""Small, untrained models from three libraries, through the whole job with default settings."""

import pytest
import torch
from models import needs_greenlet
from torch.testing import assert_close

import compresslib as cl
from compresslib.train.batches import default_forward, main_outputs

pytestmark = [needs_greenlet, pytest.mark.slow]


def pictures(*shape):
    return lambda: torch.randn(4, 3, *(shape or (32, 32)))


def tokens(*names):
    def batch():
        mask = (torch.arange(12) < torch.randint(6, 13, (4, 1))).long()
        return {name: torch.randint(4, 200, (4, 12)) for name in ("input_ids", *names)} | {
            "attention_mask": mask
        }

    return batch


def from_timm(name, batch=None, **options):
    def build():
        return pytest.importorskip("timm").create_model(name, num_classes=20, **options)

    return pytest.param(build, batch or pictures(), id=f"timm {name}")


def from_torchvision(name, build, batch=None):
    return pytest.param(
        lambda: build(pytest.importorskip("torchvision.models")),
        batch or pictures(),
        id=f"torchvision {name}",
    )


def from_transformers(name, batch, **options):
    def build():
        kind = getattr(pytest.importorskip("transformers"), name)
        return kind(kind.config_class(**options))

    return pytest.param(build, batch, id=name)


def small_video_net(models):
    parts = models.video.resnet
    stem, block = parts.R2Plus1dStem(), parts.BasicBlock(64, 64, parts.Conv2Plus1D)
    return torch.nn.Sequential(stem, block, torch.nn.AdaptiveAvgPool3d(1), torch.nn.Flatten())


def small_mobilenet(models):
    stages = [[1, 16, 1, 1], [4, 32, 2, 2], [4, 64, 1, 2]]
    return models.MobileNetV2(20, 0.5, stages)


BLOCKS = {
    "hidden_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 96,
}
TEXT = BLOCKS | {"vocab_size": 200}
TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SEQ2SEQ = {"d_model": 48} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
}
STAGES = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}
ARCHITECTURES = [
    from_timm("test_resnet"),
    from_timm("test_efficientnet"),
    from_timm("mobilenetv3_small_050", pictures(64, 64)),
    from_timm("test_convnext"),
    from_timm("test_byobnet"),
    from_timm("test_vit", img_size=32, depth=2),
    from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        embed_dim=24,
        depths=(1, 1),
        num_heads=(2, 2),
        window_size=4,
    ),
    from_timm("test_mambaout"),
    from_torchvision("mobilenet", small_mobilenet),
    from_torchvision("shufflenet", lambda m: m.ShuffleNetV2([1, 1, 1], [16, 32, 64, 96, 128], 20)),
    from_torchvision(
        "vit", lambda m: m.VisionTransformer(32, 8, 2, 2, 48, 96, representation_size=32)
    ),
    from_torchvision(
        "swin", lambda m: m.SwinTransformer([4, 4], 32, [1, 1], [2, 2], [4, 4], num_classes=20)
    ),
    from_torchvision(
        "convnext", lambda m: m.ConvNeXt([m.convnext.CNBlockConfig(48, None, 2)], num_classes=20)
    ),
    from_torchvision("video", small_video_net, pictures(3, 12, 12)),
    from_transformers(
        "GPT2LMHeadModel",
        tokens(),
        n_embd=48,
        n_layer=2,
        n_head=2,
        vocab_size=200,
        n_positions=64,
        **TOKEN_IDS,
    ),
    from_transformers("LlamaForCausalLM", tokens(), **TEXT),
    from_transformers("BertForMaskedLM", tokens(), **TEXT),
    from_transformers(
        "DistilBertModel", tokens(), dim=48, n_layers=1, n_heads=2, hidden_dim=96, vocab_size=200
    ),
    from_transformers(
        "T5ForConditionalGeneration",
        tokens("decoder_input_ids"),
        d_model=48,
        d_kv=16,
        d_ff=96,
        num_layers=1,
        num_heads=2,
        vocab_size=200,
    ),
    from_transformers(
        "BartForConditionalGeneration",
        tokens("decoder_input_ids"),
        vocab_size=200,
        max_position_embeddings=16,
        **SEQ2SEQ,
    ),
    from_transformers(
        "ViTForImageClassification", pictures(), image_size=32, patch_size=8, **BLOCKS
    ),
    from_transformers("ResNetForImageClassification", pictures(), **STAGES),
    from_transformers(
        "DetrForObjectDetection",
        pictures(),
        num_queries=8,
        backbone_config={"model_type": "resnet", **STAGES},
        **SEQ2SEQ,
    ),
    from_transformers(
        "Wav2Vec2ForCTC",
        lambda: torch.randn(4, 400),
        conv_dim=(32, 32),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=4,
        **BLOCKS,
    ),
]


def untrained(build):
    """Without the zeros and the unit statistics that would hide a wrong layer."""
    model = build()
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize(("build", "batch"), ARCHITECTURES)
def test_compresses_reloads_and_decompresses(build, batch, tmp_path):
    model, data, unseen = untrained(build), [batch() for _ in range(8)], batch()
    with torch.no_grad():
        for each in data * 3:  # gives BatchNorm its statistics
            default_forward(model.train(), each)
    small = cl.compress(model.eval(), data, ratio=3)
    report = cl.report(small)
    assert report.ratio >= 3
    unexplained = [x.name for x in report.layers if not (x.note or x.method.startswith("PQ"))]
    assert not any(small.get_submodule(name)._parameters for name in unexplained)
    assert cl.compare(model, small, [unseen]).relative_error < 0.2

    @torch.no_grad()
    def outputs(model):
        return main_outputs(default_forward(model, unseen))

    cl.save(small, tmp_path / "small.safetensors")
    expected = outputs(small)
    assert_close(
        outputs(cl.load(tmp_path / "small.safetensors", build())), expected, rtol=0, atol=0
    )
    plain = cl.decompress(small)
    assert plain.state_dict().keys() == model.state_dict().keys()
    assert_close(outputs(plain), expected, rtol=0, atol=2e-3 * expected[0].abs().max().item())
