"""Reading a text file, as chunks of tokens."""

import codecs
import io
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TOKENS, CHUNKS, TRAINING_CHUNKS = 512, 64, 4096
_FEWEST_TOKENS = 16
# Of a longer text, only pieces are tokenized: this many characters for each token that is wanted.
_CHARACTERS_A_TOKEN = 64
_PIECES = 64


def read_text(path: Path) -> str:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and this model takes a text file")
    data = path.read_bytes()  # once, since it may be a pipe
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_wide else "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}); save it so") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds zero bytes); save it so")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text


def _chunks(text: str, tokenizer: Any, length: int) -> list[list[int]]:
    """Each has the special tokens that the model expects. The last may be short."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    special = list(zip(marked["input_ids"], marked["special_tokens_mask"], strict=True))
    start = marked["special_tokens_mask"].index(0)
    before, after = marked["input_ids"][:start], [token for token, s in special[start:] if s]
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    step = length - len(before) - len(after)
    return [before + ids[at : at + step] + after for at in range(0, len(ids), step)]


def token_chunks(path: Path, tokenizer: Any, length: int, count: int, seed: int | None) -> Tensor:
    """Up to `count` rows of `length` tokens: a seeded sample, or without a seed the first ones.

    A text that does not fill one row gives a shorter one.
    """
    text, draw = read_text(path), random.Random(seed)
    if len(text) > (enough := count * length * _CHARACTERS_A_TOKEN):
        piece = enough // _PIECES
        starts = sorted(draw.sample(range(0, len(text), piece), _PIECES))
        text = text[:enough] if seed is None else "".join(text[at : at + piece] for at in starts)
    chunks = _chunks(text, tokenizer, length)
    if (found := sum(map(len, chunks))) < min(length, _FEWEST_TOKENS):
        raise ValueError(f"{path} is too short: it has {found} tokens; give thousands")
    chunks = [chunk for chunk in chunks if len(chunk) == len(chunks[0])]
    chosen = chunks[:count] if seed is None else draw.sample(chunks, min(count, len(chunks)))
    return torch.tensor(chosen)
