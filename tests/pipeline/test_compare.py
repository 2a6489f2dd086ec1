import json

import pytest
import torch
from models import convnet, images, snapshot
from torch import nn

import compresslib as cl


def test_figures_match_a_direct_computation():
    dense, other, inputs = nn.Linear(8, 5), nn.Linear(8, 5), torch.randn(30, 8)
    labels = dense(inputs).argmax(1)
    labels[:3] = -100
    result = cl.compare(dense, other, zip(inputs.split(7), labels.split(7), strict=True))
    p, q = dense(inputs).log_softmax(1), other(inputs).log_softmax(1)
    agreeing = (p.argmax(1) == q.argmax(1)).float()
    assert result.samples == 30
    assert result.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-5)
    assert result.agreement == pytest.approx(agreeing.mean().item())
    assert (result.dense_top1, result.small_top1) == pytest.approx((1, agreeing[3:].mean().item()))
    assert json.loads(json.dumps(result.to_dict()))["kl"] == result.kl
    assert f"{result.kl:.4f}" in str(result)


def test_models_run_in_eval_mode_and_come_back_unchanged():
    model = convnet()
    before = snapshot(model)
    result = cl.compare(model, model, images(2))
    assert (result.kl, result.agreement, result.dense_top1) == (0, 1, None)
    assert snapshot(model) == before


def test_bad_input():
    with pytest.raises(ValueError, match="no batches"):
        cl.compare(nn.Linear(2, 2), nn.Linear(2, 2), [])
    with pytest.raises(ValueError, match=r"\(1, 2\) and \(1, 3\)"):
        cl.compare(nn.Linear(2, 2), nn.Linear(2, 3), [torch.ones(1, 2)])
    with pytest.raises(ValueError, match="a label is 2, and the model has 2 classes"):
        cl.compare(None, nn.Linear(2, 2), [(torch.ones(1, 2), torch.tensor([2]))])
