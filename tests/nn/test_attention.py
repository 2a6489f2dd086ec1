import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from compresslib.nn.attention import SplitAttention

OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 5, "vdim": 7, "batch_first": True},
    {"add_bias_kv": True, "add_zero_attn": True},
]


def attention(options, device="cpu"):
    packed = nn.MultiheadAttention(12, 3, **options, device=device)
    for parameter in packed.parameters():
        nn.init.normal_(parameter, std=0.3)
    return packed


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("batch", [(2,), ()])
def test_every_argument_means_what_it_does_in_torch(options, batch, device):
    packed = attention(options, device)
    split = SplitAttention.of(packed)
    with torch.device(device):
        sizes = (4, 12), (6, packed.kdim), (6, packed.vdim)
        inputs = [torch.randn(*batch, *size) for size in sizes]
        padding = (torch.arange(6) > 3).expand(*batch, 6)
        masks = None, torch.rand(4, 6).triu(2) > 0, torch.rand(3 * (*batch, 1)[0], 4, 6) > 2
    if batch and not packed.batch_first:
        inputs = [tensor.transpose(0, 1) for tensor in inputs]
    flags = False, True
    for arguments in itertools.product((None, padding), flags, masks, flags):
        assert_close(split(*inputs, *arguments), packed(*inputs, *arguments), atol=1e-4, rtol=1e-4)


def test_additive_and_causal_masks():
    packed, inputs = attention({}), [torch.randn(5, 2, 12)] * 3
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    for need_weights, padding in itertools.product((False, True), (None, torch.randn(2, 5))):
        arguments = *inputs, padding, need_weights, causal, True, True
        assert_close(SplitAttention.of(packed)(*arguments), packed(*arguments))
    with pytest.raises(RuntimeError, match="attn_mask"):
        SplitAttention.of(packed)(*inputs, is_causal=True)
    with pytest.raises(RuntimeError, match=r"attn_mask.*\(1, 5\)"):
        SplitAttention.of(packed)(*inputs, attn_mask=causal[:1])


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_joining_undoes_splitting(options):
    packed = attention(options).requires_grad_("kdim" in options)
    split = pickle.loads(pickle.dumps(SplitAttention.of(packed)))
    assert_close(split.in_proj_weight, packed.in_proj_weight)
    assert_close(split.in_proj_bias, packed.in_proj_bias)
    with pytest.raises(AttributeError, match="decompress"):
        split.in_proj_weight = None
    joined = split.joined()
    assert type(joined) is nn.MultiheadAttention
    assert_close(joined.state_dict(), packed.state_dict(), rtol=0, atol=0)
    assert {p.requires_grad for p in joined.parameters()} == {"kdim" in options}
