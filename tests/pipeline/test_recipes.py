import pytest
import torch
from models import error, images, layers, mlp, needs_greenlet, snapshot, trained_convnet
from torch import nn
from torch.testing import assert_close

import compresslib as cl
from compresslib.pipeline.layers import find_layers
from compresslib.quantize.em import quantize_by_em
from compresslib.quantize.objective import Objective

pytestmark = needs_greenlet
UNTUNED = cl.BitGoesDown(layer_steps=0, global_epochs=0)


@pytest.mark.parametrize(
    ("name", "blocks", "mib", "pointwise", "classifier"),
    [
        ("resnet18", "small", 1.54, 4, 2048),
        ("resnet18", "large", 1.03, 4, 2048),
        ("resnet50", "small", 5.09, 4, 1024),
        ("resnet50", "large", 3.19, 8, 1024),
    ],
)
def test_the_papers_set_ups_and_sizes(name, blocks, mib, pointwise, classifier):
    model = pytest.importorskip("torchvision.models").get_model(name)
    methods = cl.BitGoesDown(blocks).methods(find_layers(model))
    assert methods.pop(model.conv1) == cl.Dense(torch.float16)
    assert methods[model.fc] == cl.PQ(4, classifier)
    assert methods[model.layer4[0].conv2] == cl.PQ(9 if blocks == "small" else 18, 256)
    assert methods[model.layer4[0].downsample[0]] == cl.PQ(pointwise, 256)
    if name == "resnet50":  # 64 x 64 weights
        assert methods[model.layer1[0].conv1].centroids == 512 // pointwise
    # Before Huffman coding, with one scale a layer and all other vectors in float16.
    payload = sum(2 * t.numel() for t in model.state_dict().values()) + 2 * model.fc.out_features
    for layer, pq in methods.items():
        payload += pq.packed_bytes(*layer.weight.flatten(1).shape) - 2 * layer.weight.numel()
        payload += 2 * pq.block * pq.centroids + 2
    assert mib - 0.03 < payload / 2**20 <= mib


def test_em_follows_the_gram_matrix():
    weight, gram = torch.randn(64, 32), torch.diag(torch.tensor([100.0, 1, 1, 1]).repeat(8))
    errors = []
    for hessians in [gram], []:
        found = quantize_by_em(Objective(weight, hessians), cl.PQ(4, 16), torch.Generator(), 50)
        assert len(found.indices.unique()) == 16 and len(found.scales.unique()) == 1
        errors.append(Objective(weight, [gram]).relative_error(found.decode(32)))
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("scale", [0, 1e-9, 1e9])
def test_em_ends_with_fewer_distinct_blocks_than_centroids(scale):
    weight = scale * torch.randn(3, 4)[torch.randint(3, (400,))].view(50, 32)
    found = quantize_by_em(Objective(weight), cl.PQ(4, 64), torch.Generator(), 100)
    assert_close(found.decode(32), weight, rtol=1e-3, atol=2e-3 * scale)


def test_a_codeword_steps_by_the_mean_gradient_of_its_blocks():
    dense, batch = nn.Linear(32, 24), torch.randn(64, 32)
    start = cl.compress(dense, [batch], recipe=UNTUNED)
    recipe = cl.BitGoesDown(layer_steps=1, global_epochs=0, layer_lr=5)
    tuned = cl.compress(dense, [batch], recipe=recipe)
    plain, indices = cl.decompress(start), start.indices().flatten()
    cl.ops.distill_kl(plain(batch), dense(batch).detach()).backward()
    blocks = plain.weight.grad.view(-1, 4)
    means = torch.stack([blocks[indices == code].mean(0) for code in indices])
    expected = plain.weight - 5 * (means.view(24, 32) + 1e-4 * plain.weight)
    assert (expected - plain.weight).abs().max() > 0.01
    assert_close(tuned.weight, expected, rtol=1e-3, atol=1e-4)
    assert torch.equal(tuned.bias, dense.bias)


def test_the_global_stage_helps():
    dense, batches = mlp(32, 48, 48, 16), list(5 * torch.randn(20, 64, 32))
    recipes = UNTUNED, cl.BitGoesDown(layer_steps=0, global_lr=1)
    smalls = (cl.compress(dense, batches, recipe=recipe) for recipe in recipes)
    before, after = (cl.compare(dense, small, 5 * torch.randn(2000, 32)).kl for small in smalls)
    assert after < 0.8 * before


def test_a_stage_that_diverges_is_undone():
    dense, batches = mlp(32, 48, 16), list(torch.randn(4, 64, 32))
    wild = cl.BitGoesDown(layer_steps=2, layer_lr=1e4, global_steps=2, global_lr=1e4)
    states = (cl.compress(dense, batches, recipe=r).state_dict() for r in (wild, UNTUNED))
    assert_close(*states, rtol=0, atol=0)


def test_each_stage_trains_only_what_it_should(device, tmp_path):
    dense, batches = trained_convnet().to(device), images(12)
    torch.optim.swa_utils.update_bn(batches, dense, device)
    state, test, results = snapshot(dense), images(1, 256)[0].to(device), []
    rules = {"3": cl.PQ(18, 8)}
    for recipe in UNTUNED, cl.BitGoesDown(global_epochs=0), "bit-goes-down-small":
        results.append(cl.compress(dense, iter(batches), recipe=recipe, rules=rules))
    losses = [cl.compare(dense, small, test).kl for small in results]
    assert losses[0] > losses[1]
    assert snapshot(dense) == state and not any(m.training for m in results[2].modules())
    assert [layer.method for layer in layers(results[2]).values()] == [
        "dense float16",
        "PQ(18, 8)",
        "PQ(4, 64)",
    ]
    assert torch.equal(results[0][4].running_mean, results[1][4].running_mean)
    assert not torch.equal(results[1][4].running_mean, results[2][4].running_mean)
    assert torch.equal(results[0][4].weight, results[2][4].weight)
    assert all(p.requires_grad and p.grad is None for p in results[2].parameters())
    cl.save(results[2], tmp_path / "small")
    loaded = cl.load(tmp_path / "small", trained_convnet().to(device))
    assert torch.equal(loaded(test), results[2](test))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_and_a_layer_that_never_runs(dtype):
    dense, batch = mlp(32, 48, 16).to(dtype), torch.randn(200, 32, dtype=dtype)
    dense[1].spare = nn.Linear(64, 64, dtype=dtype)
    small = cl.compress(dense, batch.split(50), recipe="bit-goes-down-large")
    assert error(dense, small, batch) < 0.9 and {p.dtype for p in small.parameters()} == {dtype}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"recipe": "bit-goes-down"}, "bit-goes-down-small"),
        ({"recipe": UNTUNED, "size": 1000}, "not size and recipe"),
        ({"recipe": UNTUNED, "batches": None}, "needs data"),
    ],
)
def test_bad_requests(options, words):
    with pytest.raises(ValueError, match=words):
        cl.compress(mlp(32, 32), **{"batches": torch.randn(8, 32)} | options)
