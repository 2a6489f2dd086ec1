"""The ways to store a layer."""

from dataclasses import dataclass, field

import torch

from ..ops._codebook_layout import MOST_CENTROIDS

MOST_BLOCK = 1 << 10
# Rows are scaled to unit size, which suits float16; their scales need bfloat16's range.
CODEBOOK_DTYPE = torch.float16
SCALE_DTYPE = torch.bfloat16


def code_bits(centroids: int) -> int:
    return max(1, (centroids - 1).bit_length())


@dataclass(frozen=True)
class PQ:
    """Product quantization: each `block` weights of a row become one of `centroids` codewords."""

    block: int = 4
    centroids: int = 256

    def __post_init__(self) -> None:
        for name, most in ("block", MOST_BLOCK), ("centroids", MOST_CENTROIDS):
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= most:
                raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r}")

    def __str__(self) -> str:
        return f"PQ({self.block}, {self.centroids})"

    @property
    def rate(self) -> float:
        """Bits of code for each weight."""
        return code_bits(self.centroids) / self.block

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block)

    def packed_bytes(self, rows: int, columns: int) -> int:
        """Of the codes, before Huffman coding."""
        return -(-rows * self.blocks(columns) * code_bits(self.centroids) // 8)

    def float_bytes(self, rows: int) -> int:
        """Of the codebook and the scales."""
        return self.centroids * self.block * CODEBOOK_DTYPE.itemsize + rows * SCALE_DTYPE.itemsize

    def stored_bytes(self, rows: int, columns: int) -> int:
        return self.packed_bytes(rows, columns) + self.float_bytes(rows)


@dataclass(frozen=True)
class Shared(PQ):
    """Weight sharing: each weight becomes one of 2**bits values. Pruned weights stay zero."""

    block: int = field(default=1, init=False, repr=False)
    centroids: int = field(default=16, init=False, repr=False)
    bits: int = 4

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 1 <= self.bits <= 8:
            raise ValueError(f"bits must be a whole number from 1 to 8, not {self.bits!r}")
        object.__setattr__(self, "centroids", 1 << self.bits)

    def __str__(self) -> str:
        return f"Shared({self.bits})"


@dataclass(frozen=True)
class Binary:
    """One bit a weight and a scale a row.

    With `activations` the layer takes the signs of its input too. A `stochastic` layer draws the
    signs of its weight at random while it trains.
    """

    activations: bool = False
    stochastic: bool = False

    def __post_init__(self) -> None:
        for name in "activations", "stochastic":
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")

    def __str__(self) -> str:
        return "binary, XNOR" if self.activations else "binary"


@dataclass(frozen=True)
class Dense:
    """Leaves a layer as it is, or rounds it to a 16-bit `dtype` for storage."""

    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(f"dtype must be None, float16 or bfloat16, not {self.dtype!r}")

    def __str__(self) -> str:
        return "dense" if self.dtype is None else f"dense {str(self.dtype).removeprefix('torch.')}"


Method = PQ | Binary | Dense
