"""Frozen binary layers beside torch's dense, int8 and int4 layers, and gemlite's 1-bit layer."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from harness import OURS, Row, graphed, main, race
from torch import Tensor
from torch.nn import functional as F

from compresslib.nn import BinaryConv2d, BinaryLinear
from compresslib.ops import binary_sign

Layer = Callable[[Tensor], Tensor]
CACHE_BYTES = 128 * 2**20  # twice the L2 of a Hopper card
MOST_COPIES = 16

# (rows, inputs, outputs)
XNOR = [(n, n, n) for n in (8192, 4096, 2048, 1024)] + [
    (4001, 4003, 4005),
    (256, 4096, 4096),
    (16, 8192, 8192),
    (1, 8192, 8192),
]
FLOAT = [(rows, 8192, 8192) for rows in (1, 4, 8, 16, 64, 256, 1024, 4096)] + [
    (1, 4096, 4096),
    (16, 4096, 11008),
    (7, 4003, 4005),
    (1, 1024, 1024),
    (256, 1024, 1024),
]
# (batch, channels, height and width)
CONVOLUTIONS = [
    (64, 64, 56),
    (64, 128, 28),
    (64, 256, 14),
    (64, 512, 7),
    (64, 100, 27),
    (1, 256, 14),
]


CPU_XNOR = [
    (256, 4096, 4096),
    (256, 1024, 1024),
    (1024, 512, 512),
    (257, 1001, 999),
    (256, 256, 256),
    (256, 128, 128),
    (1, 4096, 4096),
]
CPU_FLOAT = (
    [(rows, 4096, 4096) for rows in (1, 16, 256)]
    + [(rows, 1024, 1024) for rows in (1, 7, 1024)]
    + [(1, 256, 256), (1, 64, 64), (256, 784, 10), (1, 4096, 2), (256, 4096, 2)]
)
CPU_CONVOLUTIONS = [(4, 64, 56), (8, 256, 14), (8, 512, 7), (4, 100, 27), (8, 32, 32), (1, 32, 32)]


def contest(
    case: str, input: Tensor, makers: dict[str, Callable[[], Layer]], bytes_read: int
) -> Iterator[Row]:
    """Race layers; on a GPU, over copies of their weights and input to leave the cache behind."""
    copies = min(MOST_COPIES, -(-CACHE_BYTES // bytes_read)) if input.is_cuda else 1
    inputs = [input.clone() for _ in range(copies)]
    calls = {name: [partial(make(), each) for each in inputs] for name, make in makers.items()}
    eager = {name: lambda runs=runs: [run() for run in runs] for name, runs in calls.items()}
    yield race(f"{case} eager", eager, input.device.type, copies)
    if input.is_cuda:
        graphs = {name: graphed(runs) for name, runs in calls.items()}
        yield race(f"{case} graph", graphs, "cuda", copies)


def check(found: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(found, expected, atol=0.02 * expected.std().item(), rtol=0.02)


def int8_layer(rows: Tensor, dense: Tensor) -> Layer:
    """The product alone: its rows are already signs in int8, and its output is not scaled."""
    rows, signs = rows.char().contiguous(), binary_sign(dense).char()
    return lambda _: torch._int_mm(rows, signs.T)


def int4_layer(input: Tensor, dense: Tensor) -> Layer:
    """Codes 7 and 9 around a zero of 8, in groups of 128; it takes only bfloat16."""
    codes = (binary_sign(dense) + 8).byte()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales = F.pad(dense[:, ::128].abs().T[..., None], (0, 1)).bfloat16().contiguous()
    rows = input.bfloat16()
    return lambda _: torch._weight_int4pack_mm(rows, packed, 128, scales)


def gemlite_layer(dense: Tensor) -> Layer:
    from gemlite.helper import A16W1_HQQ_INT

    scales = 2 * dense[:, :1].abs()
    return A16W1_HQQ_INT().from_weights((dense > 0).byte(), scales, torch.full_like(scales, 0.5))


def linear(
    shape: tuple[int, int, int], binary_input: bool, dtype: torch.dtype, device: str
) -> Iterator[Row]:
    rows, columns, outputs = shape
    input = torch.randn(rows, columns, device=device, dtype=dtype)
    ours = BinaryLinear(
        columns, outputs, False, activations=binary_input, frozen=True, device=device, dtype=dtype
    )
    library, name = ours.to_dense(), str(dtype).removeprefix("torch.")
    dense = ours.weight.as_subclass(Tensor)
    makers: dict[str, Callable[[], Layer]] = {
        OURS: partial(copy.deepcopy, ours),
        name: partial(copy.deepcopy, library),
    }
    expected = library(binary_sign(input) if binary_input else input)
    check(makers[OURS]()(input), expected)
    if binary_input and rows > 16 and (columns % 8 == 0 or not input.is_cuda):
        makers["int8"] = partial(int8_layer, binary_sign(input), dense)
        check(makers["int8"]()(input).to(dtype) * ours.scales, expected)
    if binary_input and columns == outputs and not input.is_cuda:
        makers["relu"] = torch.nn.ReLU  # only a call, and as much reading and writing
    if not binary_input and rows <= 16 and columns == 8192 and dtype == torch.float16:
        makers["int4"] = partial(int4_layer, input, dense)
        check(makers["int4"]()(input).to(dtype), expected)
        if find_spec("gemlite") and rows in (1, 16):
            makers["gemlite"] = partial(gemlite_layer, dense)
            check(makers["gemlite"]()(input), expected)
    case = f"{'xnor' if binary_input else 'float'} {rows}x{columns}x{outputs} {name}"
    yield from contest(case, input, makers, input.nbytes + ours.bits.nbytes)


def convolution(
    shape: tuple[int, int, int], binary_input: bool, last: bool, dtype: torch.dtype, device: str
) -> Iterator[Row]:
    batch, channels, side = shape
    memory = torch.channels_last if last else torch.contiguous_format
    input = torch.randn(batch, channels, side, side, device=device).to(dtype, memory_format=memory)
    ours = BinaryConv2d(
        channels, channels, 3, padding=1, bias=False, activations=binary_input, frozen=True
    ).to(device, dtype)
    library = ours.to_dense().to(memory_format=memory)
    expected = library(binary_sign(input) if binary_input else input)
    check(ours(input), expected)
    makers: dict[str, Callable[[], Layer]] = {
        OURS: lambda: ours,
        str(dtype).removeprefix("torch."): lambda: library,
    }
    if binary_input and not input.is_cuda:
        makers["relu"] = torch.nn.ReLU
        windows = F.unfold(binary_sign(input), 3, padding=1).mT.flatten(0, 1)
        makers["int8"] = partial(int8_layer, windows, ours.weight.flatten(1))
        check(makers["int8"]()(input) * ours.scales, expected.movedim(1, -1).flatten(0, 2))
    kind, layout = "xnor" if binary_input else "float", "NHWC" if last else "NCHW"
    yield from contest(
        f"{kind} 3x3 {batch}x{channels}x{side}x{side} {layout}", input, makers, input.nbytes
    )


@torch.no_grad()
def run(device: str) -> Iterator[Row]:
    if device == "cpu":
        for shape in CPU_XNOR:
            yield from linear(shape, True, torch.float32, device)
        for shape in CPU_FLOAT:
            yield from linear(shape, False, torch.float32, device)
        for shape in CPU_CONVOLUTIONS:
            for last in (True, False):
                yield from convolution(shape, True, last, torch.float32, device)
        yield from convolution((8, 256, 14), False, True, torch.float32, device)
        return
    torch.backends.cudnn.benchmark = True
    for shape in XNOR:
        yield from linear(shape, True, torch.bfloat16, device)
    for shape in FLOAT:
        yield from linear(shape, False, torch.float16, device)
    for rows in (1, 16, 256):
        yield from linear((rows, 8192, 8192), False, torch.float32, device)
    for shape in CONVOLUTIONS:
        for last in (True, False):
            yield from convolution(shape, True, last, torch.bfloat16, device)
    yield from convolution((64, 256, 14), False, True, torch.bfloat16, device)


if __name__ == "__main__":
    main(run)
