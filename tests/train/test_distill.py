import copy
from collections import Counter, UserDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import compresslib as cl
from compresslib.train import heads


def perceptron(width=32, outputs=8):
    layers = nn.Linear(16, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1)
    model = nn.Sequential(*layers, nn.Linear(width, outputs))
    model[-1].weight.data *= 4
    return model


def inputs(batches=20):
    return list(torch.randn(batches, 32, 16))


def kl(teacher, student):
    batches = torch.randn(2000, 16, generator=torch.Generator().manual_seed(1))
    return cl.compare(teacher, student, batches.to(next(student.parameters()))).kl


def same(model, state):
    assert_close(model.state_dict(), state, rtol=0, atol=0)


STUDENTS = {
    "dense": lambda teacher: perceptron(24),
    "codebook": lambda teacher: cl.compress(teacher, method=cl.PQ(4, 4)),
    "binary": cl.binarize,
    "frozen binary": lambda teacher: cl.compress(teacher, method=cl.Binary()),
    "stochastic": lambda teacher: cl.binarize(teacher, stochastic=True),
}


@pytest.mark.parametrize("kind", STUDENTS)
def test_any_student_learns_and_ends_frozen(kind, device, tmp_path):
    teacher = perceptron().to(device)
    student = STUDENTS[kind](teacher).to(device).eval()
    student[3].p = 0
    before, size = kl(teacher, student), cl.report(cl.freeze(copy.deepcopy(student))).file_bytes
    history = cl.distill(
        student,
        teacher,
        inputs(40),
        epochs=12,
        lr=0.01 if "binary" in str(student).lower() else None,
    )
    assert kl(teacher, student) < 0.9 * before
    assert len(history.held_out_losses) == 13 and history.kept_epoch > 0
    assert not student.training and not any("latent" in key for key in student.state_dict())
    cl.save(student, tmp_path / "student")
    assert abs((tmp_path / "student").stat().st_size - size) <= 8


def test_the_teacher_runs_in_eval_mode_sees_the_same_batch_and_is_unchanged():
    teacher, student, seen = perceptron().train(), perceptron(), {}
    state = copy.deepcopy(teacher.state_dict())
    for model in teacher, student:
        model.register_forward_pre_hook(
            lambda m, args: seen.setdefault(m, []).append((m[1].training, args[0].clone()))
        )

    def forward(model, batch):
        return model(batch.add_(torch.randn_like(batch)))

    batches = inputs(4)
    originals = copy.deepcopy(batches)
    cl.distill(student, teacher, batches, epochs=2, forward=forward, hold_out=False)
    assert [mode for mode, _ in seen[teacher]] == [False] * 8
    assert [mode for mode, _ in seen[student]] == [True] * 8
    assert_close([x for _, x in seen[teacher]], [x for _, x in seen[student]], rtol=0, atol=0)
    assert_close(batches, originals)
    same(teacher, state)
    assert teacher[3].training and all(p.requires_grad for p in teacher.parameters())
    assert all(p.grad is None for p in teacher.parameters())


def test_models_that_work_in_place_leave_the_batches_alone():
    teacher, student = (nn.Sequential(nn.ELU(inplace=True), perceptron()) for _ in range(2))
    originals = copy.deepcopy(batches := inputs())
    cl.distill(student, teacher, batches, epochs=2)
    assert_close(batches, originals, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["codebook", "frozen binary"])
def test_harmful_training_is_undone(kind):
    teacher = perceptron()
    student = STUDENTS[kind](teacher)
    state = copy.deepcopy(student.state_dict())
    history = cl.distill(student, teacher, inputs(), epochs=2, lr=50, schedule=None)
    assert history.kept_epoch == 0 and min(history.held_out_losses[1:]) > history.held_out_losses[0]
    same(student, state)


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_codebook_students_statistics_move_only_if_they_are_wrong(spoiled):
    student = cl.compress(teacher := perceptron(), method=cl.PQ(1, 16))
    student[1].running_mean += 3 * spoiled
    modes = set()
    student.register_forward_pre_hook(lambda m, _: modes.add((m[1].training, m[3].training)))
    cl.distill(student, teacher, inputs(), epochs=3)
    assert (True, True) not in modes and student[1].track_running_stats
    assert student[1].running_mean.any() == spoiled and student[1].running_mean.abs().max() < 1


def test_the_default_rate_follows_how_far_the_student_has_to_go():
    teacher, highest = nn.Linear(16, 64), []
    for noise in 0.3, 0.01:
        student, steps = cl.compress(teacher, method=cl.PQ(1, 256)), []
        student.codebook.data += noise * torch.randn_like(student.codebook)
        history = cl.distill(student, teacher, inputs(), epochs=3, log=steps.append)
        assert history.held_out_losses[-1] < 0.5 * history.held_out_losses[0]
        highest.append(max(step["lr"] for step in steps))
    assert highest[0] >= 4 * highest[1]


def test_the_best_epoch_is_kept():
    teacher, student, held = perceptron(), perceptron(), inputs(3)
    rates = {"lr": 0.01, "schedule": lambda done: 1 if done < 0.75 else 1000}
    history = cl.distill(student, teacher, inputs(), epochs=4, hold_out=held, logits=True, **rates)
    assert history.kept_epoch == 3
    assert cl.compare(teacher, student, held).kl == pytest.approx(history.held_out_losses[3], 1e-4)


class Reiterable:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows.split(10))


SOURCES = {
    "list": lambda rows: rows.split(10),
    "few": lambda rows: rows.split(100),
    "one tensor": lambda rows: rows,
    "generator": lambda rows: iter(rows.split(10)),
    "iterable": Reiterable,
    "shuffled": lambda rows: DataLoader(TensorDataset(rows), 10, shuffle=True),
    "one loaded batch": lambda rows: DataLoader(TensorDataset(rows), 1000, shuffle=True),
    "sampled": lambda rows: DataLoader(
        TensorDataset(rows), None, sampler=BatchSampler(RandomSampler(rows), 10, False)
    ),
    "own batches": lambda rows: DataLoader(
        TensorDataset(rows), batch_sampler=torch.arange(300).view(30, 10).tolist()
    ),
    "ready batches": lambda rows: DataLoader(rows.split(10), None, shuffle=True),
}


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("source", SOURCES)
def test_held_out_samples_are_never_trained_on(source, epochs):
    student, rows, seen = perceptron(), torch.randn(300, 16), {True: Counter(), False: Counter()}
    rows[:, 0] = torch.arange(300) / 100
    student.register_forward_pre_hook(lambda m, x: seen[m.training].update(x[0][:, 0].tolist()))
    cl.distill(student, perceptron(), SOURCES[source](rows), epochs=epochs)
    assert 20 <= len(seen[False]) <= 30 and seen[False].keys().isdisjoint(seen[True])
    assert len(seen[False]) + len(seen[True]) == 300 and set(seen[True].values()) == {epochs}


def test_it_is_the_loop_that_one_would_write():
    teacher, student = perceptron().eval(), perceptron()
    twin, batches = copy.deepcopy(student), [(x, torch.randint(8, (32,))) for x in inputs(4)]
    optimizer, logged = torch.optim.SGD(student.parameters(), 0.1), []
    options = {"temperature": 3, "alpha": 0.7, "optimizer": optimizer, "schedule": None}
    torch.manual_seed(1)
    cl.distill(
        student,
        teacher,
        batches,
        epochs=2,
        accumulate=2,
        hold_out=False,
        log=logged.append,
        **options,
    )
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(twin.parameters(), 0.1), []
    for pair in [batches[:2], batches[2:]] * 2:
        loss = 0
        for x, y in pair:
            logits, targets = twin(x), (teacher(x).detach() / 3).softmax(1)
            soft = F.kl_div((logits / 3).log_softmax(1), targets, reduction="batchmean")
            loss += (0.7 * 9 * soft + 0.3 * F.cross_entropy(logits, y)) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert_close(student.state_dict(), twin.state_dict())
    assert [entry["loss"] for entry in logged] == pytest.approx(losses, 1e-4)
    assert [(e["step"], e["epoch"], e["lr"]) for e in logged[1:3]] == [(2, 1, 0.1), (3, 2, 0.1)]


def test_the_teacher_runs_once_on_a_list_unless_a_batch_changes():
    teacher, calls, batches = perceptron(), [], list(map(torch.clone, inputs(5)))
    teacher.register_forward_hook(lambda *_: calls.append(1))
    options = {"epochs": 3, "hold_out": False, "after_epoch": lambda _: batches[0].neg_()}
    cl.distill(perceptron(), teacher, batches, **options)
    assert len(calls) == 5 + 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_student_of_a_teacher_without_gradients(dtype):
    teacher = perceptron().requires_grad_(False)
    student = cl.compress(teacher, method=cl.PQ(4, 4)).to(dtype)
    history = cl.distill(student, teacher, inputs(), epochs=5)
    assert min(history.held_out_losses) < 0.9 * history.held_out_losses[0] and history.kept_epoch
    assert {(p.dtype, p.requires_grad) for p in student.parameters()} == {(dtype, False)}


class Named(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body, self.out = nn.Linear(16, width), nn.Linear(width, 3)

    def forward(self, x):
        return {"hidden": (hidden := self.body(x)), "boxes": self.out(hidden)}


@pytest.mark.parametrize(
    ("build", "shape", "options"),
    [
        (lambda: nn.Linear(16, 1), (32, 16), {}),
        (lambda: nn.Linear(16, 4), (32, 16), {"logits": False}),
        (lambda: nn.Linear(16, 4), (32, 16), {}),
        (lambda: nn.Conv1d(3, 4, 1), (8, 3, 5), {}),
        (lambda: nn.Conv2d(3, 3, 1), (8, 3, 4, 4), {}),
        (Named, (32, 16), {}),
        (Named, (32, 16), {"features": ["body", "out"]}),
    ],
)
def test_outputs_that_are_not_logits_are_matched_whole(build, shape, options):
    student, teacher, batches = build(), build(), list(torch.randn(20, *shape))
    cl.distill(student, teacher, batches, epochs=15, lr=0.03, **options)
    assert_close(student(batches[0]), teacher(batches[0]), rtol=0, atol=0.05)


class Language(nn.Module):
    def __init__(self, width, cap=False, shifts=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, width), nn.Linear(width, 50, bias=False)
        self.head.weight, self.cap, self.shifts = self.embedding.weight, cap, shifts

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.head(self.embedding(input_ids).cumsum(1).tanh())
        logits = 30 * (logits / 30).tanh() if self.cap else logits
        if labels is None:
            return {"logits": logits}
        scored = (logits[:, :-1], labels[:, 1:]) if self.shifts else (logits, labels)
        return {"loss": F.cross_entropy(scored[0].mT, scored[1]), "logits": logits}


@pytest.mark.parametrize("shifts", [False, True])
@pytest.mark.parametrize("cap", [False, True])
def test_language_models_skip_padding_and_their_heads(cap, shifts, monkeypatch):
    monkeypatch.setattr(heads, "FEWEST_CLASSES", 50)
    student, teacher = Language(6, cap, shifts), Language(9, cap, shifts)
    tokens, mask = torch.randint(50, (4, 20)), torch.arange(20) < torch.tensor([[20, 5, 9, 2]]).T
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, -100)}
    ours, theirs, sizes = student(**batch), teacher(**batch), []
    counted = F.pad(mask[:, 1:], (0, 1)) if shifts else mask
    soft = cl.ops.distill_kl(ours["logits"], theirs["logits"], mask=counted)
    student.head.register_forward_hook(lambda m, x, logits: sizes.append(logits.numel()))
    history = cl.distill(student, teacher, [batch], alpha=0.25, hold_out=False)
    assert history.losses[0] == pytest.approx((0.25 * soft + 0.75 * ours["loss"]).item(), 1e-4)
    assert (max(sizes) == 4 * 20 * 50) == cap


def test_progress_shows_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr("compresslib.train.progress._LOG_SECONDS", 0)
    cl.distill(perceptron(), perceptron(), inputs(), steps=5)
    assert "0:00:00 left  Epoch 1 of 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"alpha": 0.5}, "needs labels"),
        ({"temperature": 2, "loss": cl.nn.DistillationLoss()}, "its own temperature"),
        ({"features": ["00"]}, "no module named '00'; did you mean '0'"),
        ({"batches": []}, "no batches"),
        ({"batches": iter([])}, "no batches"),
        ({"batches": [torch.full((20, 16), torch.nan)]}, "before any training"),
        ({"teacher": perceptron(outputs=9)}, r"\(\d+, 8\).*\(\d+, 9\)"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_input_is_named_and_leaves_the_student_alone(options, words):
    student = perceptron()
    state = copy.deepcopy(student.state_dict())
    with pytest.raises(ValueError, match=words):
        cl.distill(student, **{"teacher": perceptron(), "batches": inputs()} | options)
    same(student, state)


def test_a_student_that_shares_weights_with_its_teacher_is_refused():
    teacher = perceptron()
    with pytest.raises(ValueError, match=r"shares '0\.weight'"):
        cl.distill(nn.Sequential(*teacher), teacher, inputs())
    with pytest.raises(ValueError, match="shares"):
        cl.distill(nn.Sequential(*teacher.requires_grad_(False)), teacher, inputs())


def test_a_frozen_trunk_may_be_shared():
    teacher, modes = perceptron().requires_grad_(False), set()
    state = copy.deepcopy(teacher.state_dict())
    teacher[3].register_forward_pre_hook(lambda module, _: modes.add(module.training))
    assert cl.distill(teacher[:4].append(nn.Linear(32, 8)), teacher, inputs()).kept_epoch
    assert modes == {False} and teacher[3].training
    same(teacher, state)


@pytest.mark.parametrize("returns_loss", [False, True])
def test_labels_are_shifted_under_a_forward_too(returns_loss):
    student, tokens = Language(6), torch.randint(50, (4, 20))
    batch = UserDict(input_ids=tokens, attention_mask=tokens >= 0, labels=tokens)
    expected = student(**batch)["loss"].item()
    if not returns_loss:
        student.register_forward_hook(lambda m, x, output: {"logits": output["logits"]})
    options = {"alpha": 0, "hold_out": False, "forward": lambda m, b: m(**b)["logits"]}
    assert cl.distill(student, Language(9), batch, **options).losses == [pytest.approx(expected)]


def test_a_weighted_sampler_keeps_its_rare_class():
    student, rows, seen = perceptron(), torch.randn(1000, 16), set()
    sampler = WeightedRandomSampler([49] * 20 + [1] * 980, 1000)
    student.register_forward_pre_hook(lambda m, x: seen.update(x[0][:, 0].tolist() * m.training))
    cl.distill(student, perceptron(), DataLoader(rows, 20, sampler=sampler))
    assert len(seen & set(rows[:20, 0].tolist())) >= 15


def test_a_stream_that_can_be_read_once():
    class Stream(IterableDataset):
        left = iter(inputs(30))

        def __iter__(self):
            return self.left

    assert len(cl.distill(perceptron(), perceptron(), DataLoader(Stream(), None)).losses) == 28


def test_a_last_batch_of_one_sample_and_a_caller_in_inference_mode():
    student, teacher = perceptron(), perceptron()
    with torch.inference_mode():
        history = cl.distill(student, teacher, torch.randn(129, 16).split(32), hold_out=False)
    assert len(history.losses) == 5


def test_a_half_precision_student_of_dicts():
    student, teacher = Named().bfloat16(), Named().bfloat16()
    assert cl.distill(student, teacher, [{"x": x.bfloat16()} for x in inputs()]).kept_epoch


def test_a_nan_leaves_the_best_student():
    teacher, student, batches, best = perceptron(), perceptron(), inputs(), {}

    def spoil(_):
        best.update(copy.deepcopy(student.state_dict()))
        batches[4][0] = torch.nan

    with pytest.raises(FloatingPointError):
        cl.distill(student, teacher, batches, epochs=2, lr=0.02, after_epoch=spoil)
    same(student, best)


@pytest.mark.parametrize("norms", [False, True])
def test_without_held_out_batches_no_weights_are_copied(norms):
    teacher, calls = perceptron() if norms else nn.Linear(16, 64), []
    student = cl.compress(teacher, method=cl.PQ(4, 4))
    student.register_state_dict_pre_hook(lambda *_: pytest.fail("it took the state dict"))
    student.register_forward_hook(lambda *_: calls.append(1))
    cl.distill(student, teacher, inputs(3), hold_out=False, lr=1e-3)
    assert len(calls) == 3 or norms


def test_rounding_that_undoes_the_gain_gives_the_first_student_back(monkeypatch):
    student = cl.compress(teacher := perceptron(), method=cl.PQ(4, 4))
    state, layer = copy.deepcopy(student.state_dict()), student[0]

    def ruin_new_weights():
        layer.codebook.data *= 1 if torch.equal(layer.codebook, state["0.codebook"]) else -5

    monkeypatch.setattr(layer, "end_training", ruin_new_weights)
    history = cl.distill(student, teacher, inputs(), epochs=3)
    assert min(history.held_out_losses) < history.held_out_losses[0] and history.kept_epoch == 0
    same(student, state)


def test_a_module_that_needs_its_version_to_load(tmp_path):
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata["version"] == 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    student, teacher, batches = Versioned(16, 8), nn.Linear(16, 8), inputs()
    for model in copy.deepcopy(student), student:  # the second resumes
        assert cl.distill(model, teacher, batches, workdir=tmp_path).kept_epoch


@pytest.mark.parametrize("ignored", [0, 5])
def test_labels_that_only_mark_padding(ignored):
    student, teacher, x = nn.Linear(16, 8), nn.Linear(16, 8), torch.randn(32, 16)
    labels = torch.where(torch.arange(32) < ignored, -100, 3)
    expected = cl.nn.DistillationLoss(logit_weight=0.05)(student(x[ignored:]), teacher(x[ignored:]))
    history = cl.distill(student, teacher, [(x, labels)] * 2, accumulate=2, hold_out=False)
    assert history.losses == [pytest.approx(expected.item(), 1e-4)] * 2
