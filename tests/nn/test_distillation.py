import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import compresslib as cl
from compresslib.nn import DistillationLoss, head
from compresslib.nn.features import distance


def plain(student, teacher, labels, temperature, alpha, reverse, standardize, decoupled):
    """The definitions, row by row, in float64."""

    def kl(p, q):
        p, q = (q, p) if reverse else (p, q)
        return temperature**2 * (p * (p / q).log()).sum()

    def soften(z):
        z = (z - z.mean()) / z.std(correction=0) if standardize else z
        return (z / temperature).softmax(0)

    losses = []
    for row, (s, t) in enumerate(zip(student.double(), teacher.double(), strict=True)):
        if labels is not None and labels[row] == -100:
            continue
        p, q, target = soften(t), soften(s), t.argmax() if labels is None else labels[row]
        soft, rest = kl(p, q), torch.arange(len(s)) != target
        if decoupled:
            halves = [torch.stack([z[target], z[rest].sum()]) for z in (p, q)]
            others = [z[rest] / z[rest].sum() for z in (p, q)]
            soft = decoupled[0] * kl(*halves) + decoupled[1] * kl(*others)
        hard = -s.log_softmax(0)[target]
        losses.append(soft if labels is None else alpha * soft + (1 - alpha) * hard)
    return torch.stack(losses).mean()


OPTIONS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.5, 1, 4, 20]),
        "alpha": st.sampled_from([0, 0.3, 1]),
        "reverse": st.booleans(),
        "standardize": st.booleans(),
        "decoupled": st.sampled_from([False, (1.0, 8.0), (0.5, 2.0)]),
    }
)


@given(OPTIONS, st.booleans(), st.integers(3, 40))
def test_every_mix_of_options_matches_the_definitions(device, options, labelled, classes):
    torch.manual_seed(classes)
    student, teacher = (2 * torch.randn(2, 7, classes, device=device)).requires_grad_().unbind()
    labels = torch.randint(classes, (7,), device=device) if labelled else None
    if labelled:
        labels[2] = -100
    loss = DistillationLoss(**options)(student, teacher, labels)
    expected = plain(student, teacher.detach(), labels, **options)
    assert_close(loss, expected.float(), rtol=1e-3, atol=1e-5)
    ours, to_teacher = torch.autograd.grad(loss, [student, teacher], allow_unused=True)
    assert_close(ours, torch.autograd.grad(expected, student)[0], rtol=1e-3, atol=3e-5)
    assert to_teacher is None


def test_at_high_temperature_it_matches_logits_by_squared_error():
    student, teacher = (z - z.mean(1, keepdim=True) for z in torch.randn(2, 16, 10))
    student.requires_grad_()
    limit = (student - teacher).detach() / student.numel()
    gaps = []
    for temperature in 2, 20, 200, 2000:
        (gradient,) = torch.autograd.grad(DistillationLoss(temperature)(student, teacher), student)
        gaps.append(float((gradient - limit).norm() / limit.norm()))
    assert gaps[0] > 0.1 and gaps == sorted(gaps, reverse=True) and gaps[-1] < 2e-3
    assert_close(
        DistillationLoss(2000)(student, teacher),
        F.mse_loss(student, teacher) / 2,
        rtol=5e-3,
        atol=0,
    )


@pytest.mark.parametrize(
    "options", [{}, {"standardize": True}, {"decoupled": True}, {"logit_weight": 1}]
)
def test_ignored_positions_change_nothing_whatever_they_hold(options):
    loss = DistillationLoss(2, 0.5, ignore_index=255, **options)
    student, teacher, labels = torch.randn(6, 5), torch.randn(6, 5), torch.arange(6) % 5
    labels[4:], student[4:], teacher[5] = 255, torch.nan, torch.inf
    value = loss(student.requires_grad_(), teacher, labels)
    assert_close(value, loss(student[:4], teacher[:4], labels[:4]))
    assert not torch.autograd.grad(value, student)[0][4:].any()
    assert loss(student, teacher, torch.full_like(labels, 255)) == 0


def test_maps_sequences_and_probabilities():
    loss, (student, teacher) = DistillationLoss(3, 0.4), torch.randn(2, 2, 5, 3, 4)
    labels = torch.randint(5, (2, 3, 4))
    rows = [z.movedim(1, -1).reshape(-1, 5) for z in (student, teacher)]
    expected = loss(*rows, labels.flatten())
    assert_close(loss(student, teacher, labels), expected)
    assert_close(loss(student, teacher, F.one_hot(labels, 5).movedim(-1, 1).float()), expected)
    assert_close(loss(*(z.view(2, 12, 5) for z in rows), labels.view(2, 12)), expected)
    each = DistillationLoss(3, 0.4, reduction="none")(student, teacher, labels)
    assert each.shape == labels.shape
    assert_close(each.mean(), expected)


def test_logit_weight_adds_the_squared_difference_of_classes_that_are_allowed():
    student, teacher = torch.randn(2, 6, 5)
    expected = DistillationLoss()(student, teacher) + 3 * F.mse_loss(student, teacher)
    assert_close(DistillationLoss(logit_weight=3)(student, teacher), expected)
    student[0, 0] = teacher[0, 0] = -torch.inf
    loss = DistillationLoss(logit_weight=3)(student.requires_grad_(), teacher)
    assert loss.isfinite() and torch.autograd.grad(loss, student)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("share", [None, 0.6, 0])
def test_logit_weight_in_one_node_has_both_derivatives(device, dtype, share):
    student, teacher = torch.randn(2, 7, 3, 5, device=device).to(dtype).transpose(1, 2)
    mask = None if share is None else (torch.rand(7, 3, device=device) < share).T
    teacher[..., 0] = -1e4
    if mask is not None:
        student[~mask] = torch.nan
    loss, results = DistillationLoss(2, logit_weight=3), []
    for ours in student.clone(), student.double():  # float64 has no kernel
        value = loss(ours.requires_grad_(), teacher, mask=mask)
        (slopes,) = torch.autograd.grad(5 * value, ours, retain_graph=True)
        (again,) = torch.autograd.grad(value, ours, create_graph=True)
        results.append((value, slopes, *torch.autograd.grad(again.square().sum(), ours)))
    assert_close(
        *results,
        rtol=1e-3 + 2 * torch.finfo(dtype).eps,
        atol=1e-5 + torch.finfo(dtype).eps / 2,
        check_dtype=False,
    )


def test_decoupled_survives_a_teacher_that_rules_classes_out():
    student = torch.randn(2, 4, requires_grad=True)
    teacher = torch.tensor([[0, -torch.inf, 1, 2], [-torch.inf, -torch.inf, 0, -torch.inf]])
    loss = DistillationLoss(decoupled=True)(student, teacher)
    assert 0 < loss < 100 and torch.autograd.grad(loss, student)[0].abs().max() < 10


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: DistillationLoss(0), "temperature"),
        (lambda: DistillationLoss(alpha=2), "alpha"),
        (lambda: DistillationLoss(decoupled=3), "decoupled"),
        (lambda: DistillationLoss()(torch.ones(2, 5), torch.ones(2, 1)), r"\(2, 5\).*\(2, 1\)"),
        (lambda: DistillationLoss()(torch.ones(2, 1), torch.ones(2, 1)), "no classes"),
        (lambda: DistillationLoss()(*torch.ones(2, 2, 5), torch.ones(3).long()), "labels of"),
        (lambda: DistillationLoss(features="a")(*torch.ones(2, 2, 5)), "watching"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def convolutions(width, stride=1):
    return nn.Sequential(nn.Conv2d(3, width, 3, stride), nn.ReLU(inplace=True))


def test_features_are_those_before_a_later_change_in_place():
    student, teacher, x = convolutions(4), convolutions(4), torch.randn(2, 3, 8, 8)
    loss = DistillationLoss(features=["0"], feature_weight=3)
    with loss.watching(student, teacher):
        student(x + 1)  # a pass that the loss never sees
        student(x), teacher(x)
        value = loss()
    ours, theirs = student[0](x), teacher[0](x)
    assert_close(value, 3 * (ours - theirs).square().sum() / theirs.square().sum())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in student.modules())
    with pytest.raises(ValueError, match="the teacher has no module named '7'"):
        DistillationLoss(features={"0": "7"}).watching(student, teacher).__enter__()


def test_other_widths_and_sizes_match_up_to_a_rotation():
    student, teacher, x = nn.Linear(6, 4), nn.Linear(6, 9), torch.randn(50, 6)
    loss = DistillationLoss(features="")

    def between(student, teacher, x):
        with loss.watching(student, teacher):
            student(x), teacher(x)
            return loss()

    assert between(student, teacher, x) > 0.1
    teacher.weight.data = 3 * torch.linalg.qr(torch.randn(9, 4)).Q @ student.weight.data
    assert between(student, teacher, x).abs() < 1e-5
    assert 0 < between(convolutions(4, 2), convolutions(6), torch.randn(2, 3, 12, 12)) < 1


@pytest.mark.parametrize("width", [4, 9])
def test_features_at_masked_positions_do_not_count(width):
    student, teacher, mask = torch.randn(3, 7, 4), torch.randn(3, 7, width), torch.rand(3, 7) > 0.3
    student[~mask] = teacher[~mask] = torch.nan
    student.requires_grad_()
    values = distance(student, teacher, mask), distance(student[mask], teacher[mask])
    assert_close(*((value, *torch.autograd.grad(value, student)) for value in values))


@given(OPTIONS, st.booleans(), st.booleans())
def test_heads_give_the_same_loss_and_gradients(device, monkeypatch, options, labelled, codebook):
    monkeypatch.setattr(head, "_CHUNK_LOGITS", 1)
    ours = (cl.nn.CodebookLinear if codebook else nn.Linear)(12, 33, device=device)
    theirs = nn.Linear(20, 33, bias=False, device=device)
    student = torch.randn(3, 111, 12, device=device, requires_grad=True)
    teacher, mask = torch.randn(3, 111, 20, device=device), torch.rand(3, 111, device=device) > 0.1
    labels = torch.randint(33, (3, 111), device=device) if labelled else None
    if labelled:
        labels[:, :5] = -100
    loss, results = DistillationLoss(**options), []
    for value in (
        loss.through_heads(student, ours, teacher, theirs, labels, mask=mask),
        loss(ours(student), theirs(teacher), labels, mask=mask),
    ):
        results.append((value, *torch.autograd.grad(3 * value, [student, *ours.parameters()])))
    assert_close(*results, rtol=1e-3, atol=2e-5)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("autocast", [False, True])
def test_heads_never_hold_all_the_logits(monkeypatch, autocast):
    monkeypatch.setattr(head, "_CHUNK_LOGITS", 1)
    ours, theirs, loss = nn.Linear(8, 300), nn.Linear(8, 300), DistillationLoss()
    hidden = torch.randn(1000, 8)
    with Largest() as largest:
        with torch.autocast("cpu", enabled=autocast):
            value = loss.through_heads(hidden, ours, hidden, theirs)
        value.backward()
    assert largest.elements == 128 * 300
    expected = loss(ours(hidden), theirs(hidden))
    assert_close(value, expected, rtol=0.02, atol=0)
    assert_close(ours.weight.grad, *torch.autograd.grad(expected, ours.weight), rtol=0, atol=1e-4)
    assert theirs.weight.grad is None
    assert loss.through_heads(hidden, ours, hidden, theirs, torch.full((1000,), -100)) == 0
    with pytest.raises(TypeError, match="a head must"):
        loss.through_heads(hidden, cl.nn.BinaryLinear(8, 300, activations=True), hidden, theirs)
