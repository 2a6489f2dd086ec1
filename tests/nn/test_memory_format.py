import pytest
import torch
from torch import nn

import compresslib as cl

MAKERS = {
    "codebook": lambda dense: cl.compress(dense, method=cl.PQ(4, 16)),
    "binary": cl.binarize,
    "frozen": lambda dense: cl.freeze(cl.binarize(dense, activations=True)),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("form", [torch.channels_last, torch.contiguous_format])
def test_convolutions_follow_the_format_as_torchs_do(kind, form, tmp_path):
    other = torch.channels_last if form == torch.contiguous_format else torch.contiguous_format

    def dense(form):
        return nn.Conv2d(8, 16, 3).to(memory_format=form)

    layer, inputs = MAKERS[kind](dense(form)), torch.randn(2, 8, 6, 6)
    cl.save(layer, tmp_path / "file")
    for found in (
        layer,
        MAKERS[kind](dense(other)).to(memory_format=form),
        MAKERS[kind](dense(form)).double().float(),
        cl.unfreeze(MAKERS[kind](dense(form))),
        cl.load(tmp_path / "file", dense(other)),
    ):
        assert found.channels_last == (form == torch.channels_last)
        assert cl.decompress(found).weight.is_contiguous(memory_format=form)
        assert "channels_last" not in vars(cl.decompress(found))
        assert found(inputs).is_contiguous(memory_format=form)
