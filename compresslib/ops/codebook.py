"""Products with a weight that is held as `scales[:, None] * codebook[codes]`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from ._codebook_layout import check_codes, pack_codes, unpack_codes
from ._registry import NATIVE_DTYPES, check_floating, check_same_device, define

__all__ = ["codebook_decode", "codebook_gradient", "codebook_linear", "pack_codes", "unpack_codes"]

# In the order of csrc/api/codebook.h.
PATHS = {"fastest": 0, "table": 1, "fused": 2, "library": 3}


def _indices(codes: Tensor, codebook: Tensor, scales: Tensor, columns: int) -> Tensor:
    centroids, block = codebook.shape
    return unpack_codes(codes, centroids, scales.shape[0], -(-columns // block))


def _decode_reference(
    codes: Tensor, codebook: Tensor, scales: Tensor, columns: int, taps: int = 1
) -> Tensor:
    blocks = F.embedding(_indices(codes, codebook, scales, columns), codebook)
    dense = blocks.flatten(1)[:, :columns] * scales[:, None]
    return dense.unflatten(1, (columns // taps, taps)).transpose(1, 2).flatten(1).contiguous()


def _gradient_reference(
    gradient: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    indices = _indices(codes, codebook, scales, gradient.shape[1])
    blocks, block = indices.shape[1], codebook.shape[1]
    padded = F.pad(gradient, (0, blocks * block - gradient.shape[1])).unflatten(1, (blocks, block))
    padded = padded.to(torch.promote_types(gradient.dtype, torch.float32))
    terms = (padded * scales[:, None, None]).flatten(0, 1)
    of_codebook = terms.new_zeros(codebook.shape).index_add(0, indices.flatten(), terms)
    of_scales = (padded * F.embedding(indices, codebook)).sum((1, 2))
    return of_codebook.to(codebook.dtype), of_scales.to(scales.dtype)


def _linear_reference(
    input: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor, bias: Tensor | None, path: int
) -> Tensor:
    return F.linear(input, _decode_reference(codes, codebook, scales, input.shape[-1]), bias)


_decode_op = define(
    "codebook_decode(Tensor codes, Tensor codebook, Tensor scales, SymInt columns, int taps)"
    " -> Tensor",
    _decode_reference,
    lambda codes, codebook, scales, columns, taps: codebook.new_empty(scales.shape[0], columns),
)
_gradient_op = define(
    "codebook_gradient(Tensor gradient, Tensor codes, Tensor codebook, Tensor scales)"
    " -> (Tensor, Tensor)",
    _gradient_reference,
    lambda gradient, codes, codebook, scales: (
        torch.empty_like(codebook),
        torch.empty_like(scales),
    ),
)
_linear_op = define(
    "codebook_linear(Tensor input, Tensor codes, Tensor codebook, Tensor scales, Tensor? bias,"
    " int path) -> Tensor",
    _linear_reference,
    lambda input, codes, codebook, scales, bias, path: input.new_empty(
        *input.shape[:-1], scales.shape[0]
    ),
)


def _needs_reference(codebook: Tensor) -> bool:
    """The kernels know neither float64, nor torch.func's transforms, nor forward derivatives."""
    return (
        codebook.dtype not in NATIVE_DTYPES
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _checked_weight(
    codes: Tensor, codebook: Tensor, scales: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The weight's tensors as the kernels take them: contiguous, and of one floating dtype."""
    if codebook.dim() != 2 or scales.dim() != 1 or not codebook.numel():
        raise ValueError(
            "codebook and scales must have shapes (centroids, block) and (rows,), "
            f"not {tuple(codebook.shape)} and {tuple(scales.shape)}"
        )
    centroids, block = codebook.shape
    check_codes(codes, centroids, scales.shape[0], -(-columns // block))
    if not codes.device == codebook.device == scales.device:
        check_same_device(codes=codes, codebook=codebook, scales=scales)
    if codebook.dtype != scales.dtype or not codebook.dtype.is_floating_point:
        check_floating(codebook=codebook, scales=scales)
        dtype = torch.promote_types(codebook.dtype, scales.dtype)
        codebook, scales = codebook.to(dtype), scales.to(dtype)
    return codes.contiguous(), codebook.contiguous(), scales.contiguous()


def codebook_gradient(
    gradient: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `codebook` and `scales`, from that of the dense (rows, columns) weight."""
    if gradient.dim() != 2 or gradient.shape[:1] != scales.shape:
        raise ValueError(
            f"a gradient of shape {tuple(gradient.shape)} is not (rows, columns) "
            f"for scales of shape {tuple(scales.shape)}"
        )
    check_same_device(gradient=gradient, codebook=codebook)
    codes, codebook, scales = _checked_weight(codes, codebook, scales, gradient.shape[1])
    gradient = gradient.to(codebook.dtype).contiguous()
    if _needs_reference(codebook) or _needs_gradient(gradient, codebook, scales):
        return _gradient_reference(gradient, codes, codebook, scales)
    return _gradient_op(gradient, codes, codebook, scales)


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, codes: Tensor, codebook: Tensor, scales: Tensor, columns: int, taps: int
    ) -> Tensor:
        ctx.save_for_backward(codes, codebook, scales)
        ctx.taps = taps
        return _decode_op(codes, codebook, scales, columns, taps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.taps > 1:
            gradient = gradient.unflatten(1, (ctx.taps, -1)).transpose(1, 2).flatten(1)
        return None, *codebook_gradient(gradient, *ctx.saved_tensors), None, None


def codebook_decode(
    codes: Tensor, codebook: Tensor, scales: Tensor, columns: int, *, taps: int = 1
) -> Tensor:
    """The dense (rows, columns) weight. The last block of a row may be cut short.

    With `taps`, the number of positions in a convolution's window, each row comes out
    channels-last: as (taps, channels) rather than (channels, taps).
    """
    if taps < 1 or columns % taps:
        raise ValueError(f"{taps} taps do not divide {columns} columns")
    codes, codebook, scales = _checked_weight(codes, codebook, scales, columns)
    if _needs_reference(codebook):
        return _decode_reference(codes, codebook, scales, columns, taps)
    decode = _Decode.apply if _needs_gradient(codebook, scales) else _decode_op
    return decode(codes, codebook, scales, columns, taps)


def _linear(
    input: Tensor, codes: Tensor, codebook: Tensor, scales: Tensor, bias: Tensor | None, path: int
) -> Tensor:
    dtype = input.dtype
    if codebook.dtype != dtype:
        codebook, scales = codebook.to(dtype), scales.to(dtype)
    return _linear_op(input, codes, codebook, scales, bias, path)


class _Linear(torch.autograd.Function):
    """Decodes again in backward, so that no dense weight is held in between.

    Under autocast the codebook arrives uncast, and its gradient, a long sum, keeps its precision.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        codes: Tensor,
        codebook: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        path: int,
    ) -> Tensor:
        ctx.columns = input.shape[-1]
        trains_weight = codebook.requires_grad or scales.requires_grad
        ctx.save_for_backward(input if trains_weight else None, codes, codebook, scales)
        return _linear(input, codes, codebook, scales, bias, path)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, codes, codebook, scales = ctx.saved_tensors
        samples = gradient.shape[:-1].numel()
        flat = gradient.reshape(samples, scales.shape[0])
        of_input = of_codebook = of_scales = of_bias = None
        if ctx.needs_input_grad[0]:
            dtype = gradient.dtype
            of_input = gradient @ codebook_decode(
                codes, codebook.to(dtype), scales.to(dtype), ctx.columns
            )
        if input is not None:
            of_dense = flat.T @ input.reshape(samples, ctx.columns)
            of_codebook, of_scales = codebook_gradient(of_dense, codes, codebook, scales)
        if ctx.needs_input_grad[4]:
            of_bias = flat.sum(0)
        return of_input, None, of_codebook, of_scales, of_bias, None


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    # The first test is the cheap one, and usually the only one.
    if not torch._C._is_any_autocast_enabled() or input.dtype == torch.float64:
        return None
    device = input.device.type
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def codebook_linear(
    input: Tensor,
    codes: Tensor,
    codebook: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    path: str = "fastest",
) -> Tensor:
    """`F.linear` with the decoded weight, which few rows of input never need.

    `path` is for measurements: "table", "fused" or "library" overrides the choice of kernel. One
    that cannot serve the shape gives way to another.
    """
    if path not in PATHS:
        raise ValueError(f"path is {path!r}; choose from {', '.join(PATHS)}")
    if not input.dim():
        raise ValueError("input must have shape (..., columns), not ()")
    codes, codebook, scales = _checked_weight(codes, codebook, scales, input.shape[-1])
    device = codes.device
    if input.device != device or (bias is not None and bias.device != device):
        check_same_device(input=input, codebook=codebook, bias=bias)
    if (dtype := _autocast_dtype(input)) is not None:
        check_floating(input=input)
        input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
    elif input.dtype != codebook.dtype:
        raise TypeError(f"input is {input.dtype}, but the codebook is {codebook.dtype}")
    if bias is not None:
        if bias.shape != scales.shape or bias.dtype != input.dtype:
            raise ValueError(
                f"bias must be {input.dtype} of shape {tuple(scales.shape)}, "
                f"not {bias.dtype} of shape {tuple(bias.shape)}"
            )
        bias = bias.contiguous()
    if _needs_reference(codebook):
        return _linear_reference(input, codes, codebook, scales, bias, PATHS[path])
    linear = _Linear.apply if _needs_gradient(input, codebook, scales, bias) else _linear
    return linear(input.contiguous(), codes, codebook, scales, bias, PATHS[path])


def self_check(device: torch.device) -> None:
    """Compare each kernel with its reference in float64."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = 70, 150

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def compare(actual: Tensor, expected: Tensor) -> None:
        tolerance = 3e-4 * float(expected.abs().max())
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=tolerance)

    for block, centroids in (4, 256), (1, 16), (9, 300):
        indices = torch.randint(centroids, (rows, -(-columns // block)), generator=generator)
        codes = pack_codes(indices, centroids)
        codebook, scales = normal(centroids, block), normal(rows)
        exact = codes, codebook.double(), scales.double()
        weight = codes.to(device), codebook.to(device), scales.to(device)
        dense = _decode_reference(*exact, columns)
        compare(codebook_decode(*weight, columns), dense)
        input, gradient = normal(3, columns), normal(rows, columns)
        for path in PATHS:
            compare(codebook_linear(input.to(device), *weight, path=path), input.double() @ dense.T)
        expected = _gradient_reference(gradient.double(), *exact)
        for pair in zip(codebook_gradient(gradient.to(device), *weight), expected, strict=True):
            compare(*pair)
