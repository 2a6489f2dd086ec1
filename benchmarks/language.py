"""Perplexity of a GPT-2 on chunks of 512 tokens, and how fast it generates. The cases:

dense      the model as it is
peer       torchao's 4-bit weights in the transformer blocks
4bit       the blocks' layers in so many bits a weight, all told; the rest stays as it is
8x         the whole file so many times smaller than float32
8x-speed   greedy generation beside float32, from the file that the case 8x has kept
"""

import argparse
import math
from functools import partial

import quality
import torch
from harness import OURS, Row, race
from torch import Tensor, nn

import compresslib as cl
from compresslib.cli.models import open_model
from compresslib.cli.pretrained import open_tokenizer
from compresslib.cli.text import CHUNKS, TOKENS, token_chunks

PROMPT_TOKENS, NEW_TOKENS = 32, 64


@torch.no_grad()
def perplexity(model: nn.Module, chunks: Tensor) -> float:
    losses = [float(model(chunk, labels=chunk).loss) for chunk in chunks.split(1)]
    return round(math.exp(sum(losses) / len(losses)), 3)


def block_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules() if type(m).__name__ == "Conv1D"}


def as_linear(model: nn.Module) -> nn.Module:
    """torchao does not know GPT-2's transposed layers."""
    for name, layer in block_layers(model).items():
        linear = nn.Linear(*layer.weight.shape, device="meta")
        linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
        model.set_submodule(name, linear)
    return model


def blocks_target(model: nn.Module, bits: float) -> dict:
    """Their share also pays for codebooks, scales, biases and the file's manifest."""
    layers = block_layers(model).values()
    rest = quality.float32_bytes(model) - sum(map(quality.float32_bytes, layers))
    size = rest + int(bits * sum(layer.weight.numel() for layer in layers) / 8)
    return {"size": size, "rules": {nn.Embedding: cl.Dense(), "lm_head": cl.Dense()}}


def speed(dense: nn.Module, small: nn.Module, prompt: Tensor, device: str) -> Row:
    """Times are for a new token, and include the prompt's pass."""
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    models = {OURS: small, "float32": dense}
    calls = {name: partial(m.generate, prompt, **lengths, **options) for name, m in models.items()}
    row = race("a generated token", calls, device, per=NEW_TOKENS, rounds=5)
    del row["case"]
    rates = {name: round(1e6 / time, 1) for name, time in row["microseconds"].items()}
    return {"tokens_a_second": rates, **row}


def measure(given: argparse.Namespace, case: str) -> Row:
    model, tokenizer = open_model(given.model, None).model, open_tokenizer(given.model)
    model.to(given.device)
    test = token_chunks(given.test, tokenizer, TOKENS, given.evaluated, None).to(given.device)
    blocks = list(block_layers(model))
    if case.endswith("-speed"):
        small = cl.load(quality.kept(given, case.removesuffix("-speed"))).to(given.device)
        return speed(model, small, test[:1, :PROMPT_TOKENS], given.device)
    if case == "dense":
        row = {"float32_bytes": quality.float32_bytes(model)}
    elif case == "peer":
        model, row = quality.peer(as_linear(model), given, blocks)
    else:
        batches = token_chunks(given.calibration, tokenizer, TOKENS, given.samples, 0).split(2)
        target = blocks_target(model, float(case[:-3])) if case.endswith("bit") else {}
        model, row = quality.compressed(model, batches, given, case, **target)
        layers = [layer for layer in cl.report(model).layers if layer.name in blocks]
        bits = 8 * sum(each.file_bytes for each in layers) / sum(each.weights for each in layers)
        row["bits"] = round(bits, 3)
    return row | {"evaluated_on": len(test), "perplexity": perplexity(model, test)}


if __name__ == "__main__":
    parser = quality.parser_for(
        __doc__,
        "distilbert/distilgpt2",
        r"dense|peer|[\d.]+(bit|x)(-speed)?",
        calibration="a text file",
        test="another",
    )
    parser.set_defaults(samples=CHUNKS, evaluated=32)
    quality.main(measure, parser.parse_args())
