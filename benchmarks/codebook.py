"""Codebook modules beside dense ones, and beside torch's int4, gemlite and AQLM where installed.

On a GPU each entrant runs as a CUDA graph over enough copies of its weight to overflow the L2
cache, except in the rows marked eager.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from harness import OURS, Row, graphed, main, race
from model import race_model
from torch import Tensor
from torch.nn import functional as F

import compresslib as cl
from compresslib.nn import CodebookConv2d, CodebookLinear
from compresslib.ops import codebook_decode, codebook_gradient, codebook_linear

COPIES_BYTES = 150e6
MOST_COPIES = 40
FORMATS = [(1, 16), (1, 64), (1, 256), (2, 256), (3, 128), (4, 4096), (6, 64), (9, 512), (16, 256)]
SMALL_SHAPES = [(64, 64), (256, 256), (10, 2048), (2, 4096)]
# Channels in and out, kernel, stride, the image's side, batch and block; 256 centroids.
CONVOLUTIONS = [
    ((64, 64), 3, 1, 56, 1, 2),
    ((256, 256), 3, 1, 14, 1, 6),
    ((512, 512), 3, 1, 7, 1, 9),
    ((512, 512), 3, 1, 7, 32, 9),
    ((256, 512), 3, 2, 14, 1, 9),
    ((512, 2048), 1, 1, 7, 1, 8),
    ((64, 256), 1, 1, 56, 1, 2),
    ((3, 16), 3, 2, 224, 1, 1),
]
# The same, and further options of the layer.
SPECIAL_CONVOLUTIONS = [
    (((32, 32), 3, 1, 112, 1, 1), {"groups": 32}),
    (((384, 384), 7, 1, 14, 1, 2), {"groups": 384}),
    (((128, 128), 3, 1, 28, 1, 2), {"groups": 32}),
    (((512, 512), 3, 1, 14, 1, 2), {"groups": 32}),
    (((64, 64), 3, 1, 33, 1, 3), {"dilation": 2}),
    (((1, 32), 3, 1, 28, 1, 1), {}),
]
GROUP = 128


def assert_near(actual: Tensor, expected: Tensor) -> None:
    tolerance = (3e-4 if actual.dtype == torch.float32 else 3e-2) * expected.abs().max().item()
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=tolerance)


class Entrant:
    """A function of an input and a weight, with the dense matrix that the weight stands for."""

    def __init__(self, function: Callable[..., Tensor], dense: Tensor, bits: float, *weight: Any):
        self.function, self.dense = function, dense
        copies = min(MOST_COPIES, 1 + int(COPIES_BYTES * 8 / bits / dense.numel()))
        self.weights = [copy.deepcopy(weight) for _ in range(copies if dense.is_cuda else 1)]

    def checked_calls(self, input: Tensor) -> list[Callable[[], Tensor]]:
        input = input.to(self.dense.dtype)
        calls = [partial(self.function, input, *weight) for weight in self.weights]
        assert_near(calls[0](), input.float() @ self.dense.float().T)
        return calls


def random_layer(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """With normal codewords, as clustering gives, and no bias, which some peers lack."""
    layer = kind(*args, bias=False, **kwargs).requires_grad_(False)
    layer.codebook.normal_()
    return layer


def of_module(layer: Any) -> Entrant:
    dense = layer.weight.detach()
    bits = 8 * sum(tensor.nbytes for tensor in layer.state_dict().values()) / dense.numel()
    return Entrant(lambda input, layer: layer(input), dense, bits, layer)


def torch_int4(size: int) -> Entrant:
    levels = torch.randint(16, (size, size), dtype=torch.int32)
    scales_and_zeros = torch.tensor([0.125, 0], dtype=torch.bfloat16).repeat(size // GROUP, size, 1)
    if levels.is_cuda:
        pairs = (levels[:, ::2] << 4 | levels[:, 1::2]).to(torch.uint8)
        packed, product = torch._convert_weight_to_int4pack(pairs, 8), torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(levels, 1)
        product = torch._weight_int4pack_mm_for_cpu
    return Entrant(product, (levels - 8).bfloat16() / 8, 4, packed, GROUP, scales_and_zeros)


def gemlite_int2(size: int) -> Entrant:
    from gemlite.helper import A16W2_HQQ_INT

    levels = torch.randint(4, (size, size), dtype=torch.uint8)
    scales = torch.full((size * size // GROUP, 1), 0.125, dtype=torch.float16)
    layer = A16W2_HQQ_INT().from_weights(levels, scales, torch.full_like(scales, 1.5))
    return Entrant(lambda input, layer: layer(input), (levels.half() - 1.5) / 8, 2, layer)


def aqlm_2x8(size: int, dtype: torch.dtype) -> Entrant:
    from aqlm.inference_kernels import get_forward_pass_kernel

    indices, codebooks = (
        torch.randint(256, (size, size // 8, 2)),
        torch.randn(2, 256, 1, 8).to(dtype),
    )
    dense = (codebooks[0, indices[..., 0]] + codebooks[1, indices[..., 1]]).flatten(1)
    codes = indices.to(torch.int8)
    if not codes.is_cuda:
        codes = codes.transpose(0, 1).contiguous()
    scales = torch.ones(size, 1, 1, 1, dtype=dtype)
    return Entrant(
        get_forward_pass_kernel(codebooks, False), dense, 2, codes, codebooks, scales, None
    )


def race_calls(case: str, calls: dict[str, list[Callable[[], Any]]], graph: bool = True) -> Row:
    device = torch.get_default_device().type
    # A default device sends every call of torch through Python, which would be timed too.
    with torch._C.DisableTorchFunction():
        if device == "cpu" or not graph:
            return race(case, {name: each[0] for name, each in calls.items()}, device)
        count = max(8, *map(len, calls.values()))
        graphs = {name: graphed((each * count)[:count]) for name, each in calls.items()}
        return race(case, graphs, device, per=count)


def linear(
    shape: tuple[int, int],
    block: int,
    centroids: int,
    dtype: torch.dtype,
    batches: list[int],
    peers: dict[str, Entrant] | None = None,
) -> Iterator[Row]:
    layer = random_layer(
        CodebookLinear, *shape[::-1], block=block, centroids=centroids, dtype=dtype
    )
    entrants = {OURS: of_module(layer), "dense": of_module(cl.decompress(layer)), **(peers or {})}
    if layer.codes.is_cuda and dtype != torch.float32:
        weight = layer.codes, layer.codebook, layer.scales
        tiled = partial(codebook_linear, path="tiled")
        entrants["path=tiled"] = Entrant(tiled, layer.weight, layer.method.rate, *weight)
    for batch in batches:
        input = torch.randn(batch, shape[1])
        calls = {name: entrant.checked_calls(input) for name, entrant in entrants.items()}
        case = f"{shape[0]}x{shape[1]} d{block} k{centroids} {str(dtype)[6:]} batch {batch}"
        yield race_calls(case, calls)
        if input.is_cuda and peers and batch == 1:
            yield race_calls(f"{case} eager", calls, graph=False)


def convolution(
    channels: tuple[int, int],
    kernel: int,
    stride: int,
    side: int,
    batch: int,
    block: int,
    dtype: torch.dtype,
    **options: int,
) -> Row:
    padding = kernel // 2 * options.get("dilation", 1)
    layer = random_layer(
        CodebookConv2d, *channels, kernel, stride, padding, block=block, dtype=dtype, **options
    )
    layers = {OURS: layer, "dense": cl.decompress(layer).to(memory_format=torch.channels_last)}
    input = torch.randn(batch, side, side, channels[0], dtype=dtype).permute(0, 3, 1, 2)
    assert_near(*(each(input) for each in layers.values()))
    case = f"conv {kernel}x{kernel}/{stride} {channels[0]}x{side}x{side} to {channels[1]}"
    case += "".join(f" {name} {value}" for name, value in options.items())
    calls = {name: [partial(each, input)] for name, each in layers.items()}
    return race_calls(f"{case} d{block} batch {batch}", calls)


def resnet18() -> Iterator[Row]:
    """Random codes in the paper's small blocks. model.py times a real file."""
    from torchvision.models import resnet18

    model = resnet18()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Conv2d) and name != "conv1":
            block = 9 if layer.kernel_size == (3, 3) else 4
            model.set_submodule(
                name, CodebookConv2d(**CodebookConv2d.options_of(layer), block=block)
            )
    model.fc = CodebookLinear(512, 1000, centroids=2048)
    with torch._C.DisableTorchFunction():
        yield from race_model("resnet18", model, "cuda")


def decode_and_gradient(size: int, block: int, centroids: int) -> Iterator[Row]:
    layer = random_layer(CodebookLinear, size, size, block=block, centroids=centroids)
    weight = _, codebook, scales = layer.codes, layer.codebook, layer.scales
    indices, dense = layer.indices().long(), torch.randn(size, size)

    def index_add() -> Tensor:
        terms = (dense * scales[:, None]).view(-1, block)
        return torch.zeros_like(codebook).index_add_(0, indices.view(-1), terms)

    decodes = {
        OURS: [lambda: codebook_decode(*weight, size)],
        "embedding": [lambda: F.embedding(indices, codebook).flatten(1) * scales[:, None]],
    }
    gradients = {OURS: [lambda: codebook_gradient(dense, *weight)[0]], "index_add": [index_add]}
    for name, calls in ("decode", decodes), ("gradient", gradients):
        torch.testing.assert_close(*(each[0]() for each in calls.values()), rtol=1e-3, atol=1e-3)
        yield race_calls(f"{name} {size}x{size} d{block} k{centroids}", calls)


def run_cuda() -> Iterator[Row]:
    half, large = torch.float16, (8192, 8192)
    peers = {"int4": torch_int4(8192)}
    if find_spec("gemlite"):
        peers["gemlite"] = gemlite_int2(8192)
    if find_spec("aqlm"):
        peers["aqlm"] = aqlm_2x8(8192, half)
    yield from linear(large, 4, 256, half, [1, 4, 16], peers)
    yield from linear(large, 4, 256, half, [32, 64, 128, 256, 1024])
    yield from linear(large, 4, 256, torch.bfloat16, [1, 16])
    yield from linear(large, 4, 256, torch.float32, [1, 16, 256])
    for block, centroids in FORMATS:
        yield from linear(large, block, centroids, half, [1, 16])
    for shape in (4096, 4096), (11008, 4096), (4099, 4097), (768, 3072):
        yield from linear(shape, 4, 256, half, [1, 16, 128, 1024])
    for layer in CONVOLUTIONS:
        yield convolution(*layer, half)


def run_cpu() -> Iterator[Row]:
    single = torch.float32
    yield from linear((4096, 4096), 4, 256, single, [1], {"int4": torch_int4(4096)})
    yield from linear((4096, 4096), 4, 256, single, [2, 4, 8, 16, 64, 256, 1024])
    yield from linear((4096, 4096), 4, 256, torch.bfloat16, [1, 16, 256])
    for block, centroids in FORMATS:
        yield from linear((4096, 4096), block, centroids, single, [1])
    for block, centroids in (4, 256), (1, 16), (1, 256):
        yield from linear((777, 1001), block, centroids, single, [1, 7, 50, 1024])
    yield from linear((777, 1001), 1, 256, torch.bfloat16, [8, 256])
    yield from linear((4, 4), 4, 256, single, [1])  # little but the call
    for shape in SMALL_SHAPES:
        for block, centroids in (1, 16), (1, 256), (4, 256):
            yield from linear(shape, block, centroids, single, [1, 8, 256])
    for layer in CONVOLUTIONS:
        yield convolution(*layer, single)
    for layer, options in SPECIAL_CONVOLUTIONS:
        yield convolution(*layer, single, **options)


def aqlm_on_one_thread() -> Iterator[Row]:
    """With more, AQLM's threads race on its output, which then comes out wrong."""
    import numba

    numba.set_num_threads(1)
    torch.set_num_threads(1)
    peers = {"aqlm": aqlm_2x8(4096, torch.float32)}
    for row in linear((4096, 4096), 4, 256, torch.float32, [1], peers):
        yield row | {"threads": 1}


def run(device: str) -> Iterator[Row]:
    torch.set_default_device(device)
    yield from run_cuda() if device == "cuda" else run_cpu()
    yield from decode_and_gradient(1024, 1, 16)
    yield from decode_and_gradient(4096 if device == "cuda" else 2048, 4, 256)
    if device == "cuda" and find_spec("torchvision"):
        yield from resnet18()
    if device == "cpu" and find_spec("aqlm"):
        yield from aqlm_on_one_thread()


if __name__ == "__main__":
    main(run)
