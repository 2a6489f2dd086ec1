"""Weights and data on which clustering tends to hang, grow or produce NaN."""

import pytest
import torch
from models import correlated, error, layers, mlp, needs_greenlet, snapshot
from torch import nn

import compresslib as cl

pytestmark = needs_greenlet


def test_a_depthwise_convolution_stays_dense_with_the_reason():
    conv = nn.Conv2d(32, 32, 3, groups=32)
    small = cl.compress(conv, [torch.randn(4, 32, 8, 8)], method=cl.PQ(9, 256))
    assert layers(small)[""].note == "too small to gain from PQ(9, 256)"
    assert torch.equal(small.weight, conv.weight)


def test_fewer_blocks_than_centroids():
    linear = nn.Linear(16, 8)
    small = cl.compress(linear, method=cl.PQ(4, 256))
    assert "too small" in layers(small)[""].note
    assert torch.equal(small.weight, linear.weight)


@pytest.mark.parametrize("data", [None, torch.randn(100, 64)])
@pytest.mark.parametrize("target", [{"method": cl.PQ(4, 256)}, {"ratio": 6}])
@pytest.mark.parametrize("distinct", [0, 3])
def test_few_distinct_blocks_are_kept_exactly(distinct, target, data):
    linear = nn.Linear(64, 64)
    table = torch.randn(distinct, 4) if distinct else torch.zeros(1, 4)
    linear.weight.data = table[torch.randint(len(table), (64, 16))].flatten(1)
    small = cl.freeze(cl.compress(linear, data, **target))
    assert isinstance(small, cl.nn.CodebookLinear)
    assert torch.equal(small.weight, linear.weight)
    assert torch.equal(small.bias, linear.bias)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_rows_of_any_size_and_a_row_of_zeros(scale):
    linear, data = nn.Linear(64, 64, bias=False), torch.randn(500, 64)
    linear.weight.data *= scale
    linear.weight.data[5] = 0
    small = cl.compress(linear, data, method=cl.PQ(1, 64))
    assert error(linear, small, data) < 0.03
    assert not small.weight[5].any()


def test_a_mask_buffer_is_untouched():
    model = mlp(64, 64)
    model.register_buffer("mask", torch.full((8, 8), -torch.inf).triu(1) + 0.1)
    assert torch.equal(cl.compress(model, correlated(64), ratio=6).mask, model.mask)


def test_a_nan_is_named_before_the_long_work():
    model, data, steps = mlp(64, 64, 64), correlated(64), []
    data[3][0, 0] = torch.nan
    with pytest.raises(ValueError, match="batch 3 holds a NaN"):
        cl.compress(model, data, ratio=6, progress=lambda *step: steps.append(step))
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"'2\.weight' holds a NaN"):
        cl.compress(model, data[:3], ratio=6, progress=lambda *step: steps.append(step))
    assert not steps


@pytest.mark.parametrize("data", [None, torch.randn(200, 10)])
def test_a_last_block_is_padded(data):
    linear = nn.Linear(10, 7)
    before = snapshot(linear)
    small = cl.compress(linear, data, method=cl.PQ(4, 16))
    assert small.indices().shape == (7, 3)
    assert error(linear, small, torch.randn(99, 10)) < 0.3
    assert snapshot(linear) == before


def test_one_sample_falls_back_to_the_weights():
    linear = nn.Linear(64, 64)
    small = cl.compress(linear, [torch.randn(1, 64)], method=cl.PQ(2, 64))
    assert torch.equal(small.weight, cl.compress(linear, method=cl.PQ(2, 64)).weight)
    assert "clustered on its weights" in layers(small)[""].note
    harsh = cl.compress(nn.Linear(256, 256), [torch.randn(1, 256)], ratio=16)
    assert "clustered on its weights" in layers(harsh)[""].note


def test_a_dead_channel_keeps_its_weights():
    linear, data = nn.Linear(64, 64), torch.randn(500, 64)
    data[:, 7] = 0
    small = cl.compress(linear, data, method=cl.PQ(1, 32))
    assert (small.weight - linear.weight)[:, 7].norm() < 0.1 * linear.weight[:, 7].norm()
    assert "1 inputs never varied" in layers(small)[""].note


def test_a_branch_that_never_runs():
    model = nn.ModuleDict({"used": nn.Linear(128, 128), "idle": nn.Linear(128, 128)})
    small = cl.compress(model, correlated(128), ratio=9, forward=lambda m, x: m.used(x))
    assert "clustered on its weights" in layers(small)["idle"].note
    assert error(model.idle, small.idle, torch.randn(99, 128)) < 0.15


@pytest.mark.parametrize("block", [1, 2])
def test_a_large_codebook_comes_in_order_of_use_and_keeps_pruned_weights(block, monkeypatch):
    linear = nn.Linear(256, 256)
    linear.weight.data = torch.randn(256, 256) ** 3 * (torch.rand(256, 256) < 0.5)
    ordered = cl.compress(linear, method=cl.PQ(block, 512))
    monkeypatch.setattr("compresslib.pipeline.codes._MOST_UNORDERED", 512)
    unordered = cl.compress(linear, method=cl.PQ(block, 512))
    assert torch.equal(ordered.weight, unordered.weight) and ordered.pruned == (block == 1)
    assert (ordered.indices().flatten().bincount()[1:].diff() >= 0).all()
    assert cl.report(ordered).file_bytes < cl.report(unordered).file_bytes - 50
