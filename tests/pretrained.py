"""Tiny, randomly initialised transformers models, and a tokenizer of whole words."""

import tokenizers
import transformers

WORDS = [f"w{index}" for index in range(60)]
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TEXT = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_ENCODER = _LAYERS | _TEXT | {"max_position_embeddings": 32}
_VISION = _LAYERS | {"image_size": 16, "patch_size": 4}
SETTINGS = {
    "GPT2LMHeadModel": _TEXT | {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32},
    "LlamaForCausalLM": _ENCODER,
    "MixtralForCausalLM": _ENCODER | {"num_key_value_heads": 2, "num_local_experts": 2},
    "Wav2Vec2Model": _LAYERS | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4},
    "BertForMaskedLM": _ENCODER,
    "RobertaModel": _ENCODER,
    "T5ForConditionalGeneration": _TEXT
    | {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1}
    | {"decoder_start_token_id": 0},
    "ViTForImageClassification": _VISION | {"id2label": {0: "red", 1: "green", 2: "blue"}},
    "Dinov2Model": _VISION,
    "DetrForObjectDetection": {
        **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
        "num_queries": 5,
        "backbone_config": {"model_type": "timm_backbone", "backbone": "test_resnet"},
    },
}


def tiny(name, **changes):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SETTINGS[name] | changes)).eval()


def tokenizer(marks_ends=False):
    vocabulary = {word: index for index, word in enumerate(_SPECIAL + WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if marks_ends:
        words.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]")
