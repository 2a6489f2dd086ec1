import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from compresslib.ops import kl
from compresslib.ops.kl import distill_kl

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ROUNDING = {torch.float32: 0, torch.float16: 2**-11, torch.bfloat16: 2**-8}
INF = math.inf


def plain(student, teacher, temperature=1.0, *, dim=-1, mask=None, reduction="mean"):
    log_q, log_p = ((logits / temperature).log_softmax(dim) for logits in (student, teacher))
    ratio = (log_p - log_q).masked_fill(log_p.isneginf(), 0)
    losses = (log_p.exp() * ratio).sum(dim) * temperature**2
    kept = torch.ones_like(losses) if mask is None else mask
    losses = losses * kept
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum().clamp(min=1)}[
        reduction
    ]


def run(function, student, teacher, *args, upstream=None, **kwargs):
    """The loss and both gradients, with the inputs' strides left as they are."""
    student, teacher = student.detach().requires_grad_(), teacher.detach().requires_grad_()
    loss = function(student, teacher, *args, **kwargs)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    return loss.detach(), *torch.autograd.grad(loss, (student, teacher), upstream)


def check(student, teacher, *args, function=distill_kl, tolerance=1e-4, floor=1e-12, **kwargs):
    """Against float64. A gradient's error is measured by the largest entry of its own row."""
    loss, *gradients = run(function, student, teacher, *args, **kwargs)
    args = map(float, args)
    exact_loss, *exact = run(plain, student.double(), teacher.double(), *args, **kwargs)
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss.double(), exact_loss, rtol=tolerance, atol=1e-11)
    for logits, gradient, expected in zip((student, teacher), gradients, exact, strict=True):
        assert (gradient.dtype, gradient.shape) == (logits.dtype, logits.shape)
        largest = expected.abs().amax(kwargs.get("dim", -1), keepdim=True)
        allowed = tolerance * largest + ROUNDING[logits.dtype] * expected.abs() + floor
        allowed += 2**-24 * (logits.dtype == torch.float16)  # subnormals
        worst = ((gradient - expected).abs() / allowed).max().item()
        assert worst <= 1


def pair(*shape, device, dtype=torch.float32, spread=2.0):
    return tuple((spread * torch.randn(shape)).to(device, dtype) for _ in range(2))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [(131, 2), (67, 10), (35, 33), (19, 111), (9, 256), (5, 989), (3, 4099), (2, 20_011)],
    ids=str,
)
def test_matches_float64(device, dtype, shape):
    check(*pair(*shape, device=device, dtype=dtype), 2.0, reduction="none")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_256_000_classes(device, dtype):
    check(*pair(256_000, device=device, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 5, 7, 9), (2, 70, 37), (2, 2500, 3), (1, 2100, 17)], ids=str)
def test_classes_on_an_inner_axis(device, dtype, shape):
    check(*pair(*shape, device=device, dtype=dtype), 2.0, dim=1, reduction="none")


@given(
    shape=st.lists(st.integers(1, 9), min_size=0, max_size=3),
    classes=st.integers(1, 150),
    place=st.integers(0, 3),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    temperature=st.sampled_from([0.7, 1.0, 4.0, 20.0]),
    masked=st.booleans(),
    reduction=st.sampled_from(kl.REDUCTIONS),
)
def test_any_mix_of_options(device, shape, classes, place, dtypes, temperature, masked, reduction):
    torch.manual_seed(classes)
    dim = min(place, len(shape))
    student, teacher = pair(*shape[:dim], classes, *shape[dim:], device=device)
    check(
        student.to(dtypes[0]),
        teacher.to(dtypes[1]),
        temperature,
        dim=dim,
        mask=(torch.rand(shape) < 0.6).to(device) if masked else None,
        reduction=reduction,
        upstream=torch.randn(shape if reduction == "none" else ()),
    )


@pytest.mark.parametrize("teacher_dtype", DTYPES)
@pytest.mark.parametrize("student_dtype", DTYPES)
def test_each_pair_of_dtypes(device, student_dtype, teacher_dtype):
    student, teacher = pair(5, 301, device=device)
    check(student.to(student_dtype), teacher.to(teacher_dtype), reduction="sum")


def test_a_mean_over_many_rows(device):
    check(*pair(9000, 3, device=device), mask=torch.rand(9000, device=device) < 0.5)


SHAPES = [(40, 2), (20, 10), (4, 1000), (2, 32_000), (1, 300, 20)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("spread", "temperature", "offset"), [(1, 1, 0), (4, 1, 100), (3, 8, -5)])
def test_near_agreement(device, shape, spread, temperature, offset):
    teacher = spread * torch.randn(shape, device=device)
    noise = 1.4e-3 * temperature * torch.randn_like(teacher)  # a KL of about 1e-6
    check(teacher + noise + offset, teacher, temperature, dim=1, reduction="none", tolerance=3e-3)


@pytest.mark.parametrize("shape", [(1, 1000), (1, 100_000), (1, 1000, 16)], ids=str)
def test_one_class_stands_out_from_a_flat_teacher(device, shape):
    teacher = torch.zeros(shape, device=device)
    student = teacher.clone()
    student[:, 500] = 0.26
    check(student, teacher, dim=1, tolerance=1e-2)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_equal_logits_give_exactly_zero(device, shape):
    logits, _ = pair(*shape, device=device)
    assert not any(result.any() for result in run(distill_kl, logits, logits, 3.0, dim=1))


@pytest.fixture(params=[2, 700, 9000])
def widen(request, device):
    """Repeats each of two logits, which leaves the KL as it is and reaches the other kernels."""
    return lambda logits, dtype=torch.float32: torch.tensor(
        [logits], dtype=dtype, device=device
    ).repeat_interleave(request.param // 2, dim=1)


def through_reference(student, teacher, temperature=1.0):
    return kl.reference(student, teacher, None, temperature, 1, "mean")


both_routes = pytest.mark.parametrize("function", [distill_kl, through_reference])


@both_routes
@pytest.mark.parametrize(
    ("student", "teacher", "temperature", "dtype"),
    [
        ([0.5, 0], [0, -INF], 1, torch.float32),
        ([0, 0.5], [-INF, 0], 1, torch.float16),
        ([0, -INF], [0, -INF], 1, torch.bfloat16),
        ([0, -200], [0, -200], 1, torch.float32),
        ([0, -200], [-200, 0], 1, torch.float32),
        ([60_000, -60_000], [60_000, 60_000], 1, torch.float16),
        ([9, -8], [-7, -7.125], 0.05, torch.float16),
        ([1e30, 1e30], [0, 1], 1, torch.float32),
    ],
)
def test_extreme_logits_stay_finite(widen, function, student, teacher, temperature, dtype):
    check(widen(student, dtype), widen(teacher, dtype), temperature, function=function, floor=1e-6)


@both_routes
@pytest.mark.parametrize("teacher", [[0, 0], [0, -200], [-200, 0]])
def test_an_infinite_kl_is_not_hidden(widen, function, teacher):
    student, teacher = widen([0, -INF]), widen(teacher)
    loss, gradient, _ = run(function, student, teacher)
    assert loss == INF
    torch.testing.assert_close(gradient, student.softmax(1) - teacher.softmax(1))


@pytest.mark.parametrize("filler", [-INF, torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("shape", [(3, 30), (3, 9000), (1, 300, 20)], ids=str)
def test_a_top_k_teacher_and_a_padded_vocabulary(device, shape, filler):
    student, teacher = pair(*shape, device=device)
    student[:, ::3] = teacher[:, ::3] = filler
    teacher[teacher < teacher.topk(5, dim=1).values[:, -1:]] = filler
    check(student, teacher, 0.5, dim=1, reduction="none")


@pytest.mark.parametrize("poison", [math.nan, INF])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("shape", [(3, 5), (3, 301), (3, 9000), (3, 9, 20)], ids=str)
def test_a_nan_stays_in_its_row(device, shape, side, poison):
    logits = pair(*shape, device=device)
    clean = run(distill_kl, *logits, dim=1, reduction="none")
    logits[side][1, 3] = poison
    for result, expected in zip(
        run(distill_kl, *logits, dim=1, reduction="none"), clean, strict=True
    ):
        assert result[1].isnan().all()
        assert torch.equal(result[::2], expected[::2])
    assert distill_kl(*logits, dim=1).isnan()


@pytest.mark.parametrize("classes", [5, 301, 9000])
def test_padding_changes_nothing(device, classes):
    student, teacher = pair(6, classes, device=device)
    mask = torch.tensor([1, 0, 0, 1, 1, 0], device=device)
    kept = mask.bool()
    student[~kept], teacher[~kept] = math.nan, -INF
    loss, *gradients = run(distill_kl, student, teacher, mask=mask)
    expected_loss, *expected = run(distill_kl, student[kept], teacher[kept])
    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close([gradient[kept] for gradient in gradients], expected)
    assert not any(gradient[~kept].any() for gradient in gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reduction", kl.REDUCTIONS)
def test_everything_masked_gives_zeros(device, reduction, dtype):
    logits = torch.full((4, 70), math.nan, device=device, dtype=dtype)
    mask = torch.zeros(4, dtype=torch.bool, device=device)
    results = run(distill_kl, logits, logits, mask=mask, reduction=reduction)
    assert not any(result.any() for result in results)


def test_the_mean_is_the_same_in_any_arrangement(device):
    student, teacher = pair(6, 5, device=device)
    expected = distill_kl(student, teacher)
    for arrange, dim in [
        (lambda logits: logits.view(2, 3, 5), -1),
        (lambda logits: logits.view(1, 2, 3, 5).permute(0, 3, 1, 2).contiguous(), 1),
        (lambda logits: logits.T.contiguous(), 0),
    ]:
        loss = distill_kl(arrange(student), arrange(teacher), dim=dim)
        torch.testing.assert_close(loss, expected)


LAYOUTS = {
    "every other class": lambda x: x.repeat_interleave(2, dim=-1)[..., ::2],
    "every other row": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "all but the last row": lambda x: torch.cat([x, x[:, :1]], dim=1)[:, :-1],
    "trimmed vocabulary": lambda x: torch.cat([x, x[..., :3]], dim=-1)[..., :-3],
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(device, layout, dim):
    student, teacher = pair(2, 3, 2, 72, device=device, dtype=torch.bfloat16)
    arrange = LAYOUTS[layout]
    check(arrange(student), arrange(teacher), dim=dim, reduction="none")
    check(arrange(student), teacher, dim=dim)
    check(student, arrange(teacher), dim=dim)


def test_a_strided_mask_and_an_expanded_gradient(device):
    mask = (torch.rand(4, 3, device=device) < 0.5).T
    upstream = torch.randn(4, device=device).expand(3, 4)
    check(*pair(3, 4, 50, device=device), mask=mask, reduction="none", upstream=upstream)


@pytest.mark.parametrize("reduction", kl.REDUCTIONS)
@pytest.mark.parametrize("shape", [(0, 7), (0, 7, 3), (3, 7, 0)], ids=str)
def test_no_positions(device, shape, reduction):
    loss, *gradients = run(distill_kl, *pair(*shape, device=device), dim=1, reduction=reduction)
    assert loss.shape == (shape[:1] + shape[2:] if reduction == "none" else ())
    assert not loss.any()
    assert [gradient.shape for gradient in gradients] == [shape, shape]


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("shape", [(4, 300), (4, 6), (2, 6, 20)], ids=str)
def test_backward_twice_for_one_input(device, shape, side):
    logits = pair(*shape, device=device)
    expected = run(distill_kl, *logits, dim=1)[1 + side]
    logits[side].requires_grad_()
    loss = distill_kl(*logits, dim=1)
    (2 * loss).backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(logits[side].grad, 3 * expected)


def test_a_loss_scale_rescues_small_float16_gradients(device):
    student, teacher = pair(64, 1000, device=device, dtype=torch.float16, spread=0.05)
    check(student, teacher, upstream=torch.tensor(65_536.0))


def test_gradcheck(device):
    logits = [x.requires_grad_() for x in pair(3, 4, 2, device=device, dtype=torch.float64)]
    mask = torch.tensor([[1, 0], [1, 1], [0, 1]], device=device)

    def loss(student, teacher):
        return distill_kl(student, teacher, 1.5, dim=1, mask=mask, reduction="none")

    assert torch.autograd.gradcheck(loss, logits)
    assert torch.autograd.gradgradcheck(loss, logits)


@pytest.mark.parametrize("reduction", kl.REDUCTIONS)
def test_the_fallback_for_devices_without_kernels(reduction):
    student, teacher = pair(3, 9, 4, device="cpu")
    student[0], teacher[:, 2] = math.nan, -INF
    mask = torch.arange(12).view(3, 4) > 4
    arguments = (student, teacher, mask, 2.0, 1, reduction)
    loss, statistics = kl._forward_reference(*arguments)
    gradients = kl._backward_reference(loss, statistics, *arguments, True, True)
    options = {"dim": 1, "mask": mask, "reduction": reduction, "upstream": loss}
    expected = run(distill_kl, student, teacher, 2.0, **options)
    torch.testing.assert_close((loss, *gradients), expected)


@pytest.mark.slow
def test_second_derivatives_and_function_transforms(device):
    student, teacher = pair(3, 5, device=device)
    hessian = torch.autograd.functional.hessian
    torch.testing.assert_close(
        hessian(lambda x: distill_kl(x, teacher), student),
        hessian(lambda x: plain(x, teacher), student),
    )
    per_sample = torch.vmap(torch.func.grad(distill_kl))(student, teacher)
    torch.testing.assert_close(per_sample, student.softmax(1) - teacher.softmax(1))


@pytest.mark.slow
def test_forward_mode(device):
    student, teacher = pair(3, 5, device=device)
    tangent = torch.randn_like(student)
    with forward_ad.dual_level():
        loss = distill_kl(forward_ad.make_dual(student, tangent), teacher)
        slope = forward_ad.unpack_dual(loss).tangent
    torch.testing.assert_close(slope, (run(distill_kl, student, teacher)[1] * tangent).sum())


@pytest.mark.slow
def test_a_temperature_schedule_compiles_once(device):
    compiled = torch.compile(lambda *arguments: distill_kl(*arguments), fullgraph=True)
    logits = pair(3, 40, device=device, dtype=torch.bfloat16)
    for temperature in torch.linspace(1, 4, 12, device=device):
        check(*logits, temperature, function=compiled)
        check(*logits, temperature)
    assert run(compiled, *logits, -temperature)[0].isnan()


def test_autocast_and_inference_mode(device):
    student, teacher = pair(4, 100, device=device)
    with torch.autocast(device, torch.bfloat16):
        check(student @ torch.eye(100, device=device), teacher)
    with torch.inference_mode():
        torch.testing.assert_close(distill_kl(student + 0, teacher), plain(student, teacher))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"teacher": torch.ones(2, 1)}, ValueError, r"\(2, 5\).*\(2, 1\)"),
        ({"teacher": torch.ones(2, 6)}, ValueError, r"\(2, 5\).*\(2, 6\)"),
        ({"teacher": torch.ones(2, 5).long()}, TypeError, "teacher.*int64"),
        ({"teacher": torch.ones(2, 5, device="meta")}, ValueError, "cpu.*meta"),
        ({"student": torch.ones(2, 0), "teacher": torch.ones(2, 0)}, ValueError, "no classes"),
        ({"mask": torch.ones(2, 5).bool()}, ValueError, r"\(2, 5\).*\(2,\)"),
        ({"mask": torch.ones(2)}, TypeError, "mask.*float32"),
        ({"dim": 2}, ValueError, r"dim 2.*\(2, 5\)"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"temperature": math.nan}, ValueError, "temperature"),
        ({"temperature": torch.ones((), requires_grad=True)}, TypeError, "temperature"),
        ({"reduction": "batchmean"}, ValueError, "batchmean"),
    ],
)
def test_errors_name_the_cause(changes, error, message):
    with pytest.raises(error, match=message):
        distill_kl(**{"student": torch.ones(2, 5), "teacher": torch.ones(2, 5), **changes})


def test_the_binding_checks_a_direct_call(device):
    student, teacher = pair(4, 5, device=device)
    mask = torch.ones(3, dtype=torch.bool, device=device)
    with pytest.raises(RuntimeError, match="shape"):
        torch.ops.compresslib.distill_kl(student, teacher[:2], None, 1.0, 1, "sum")
    with pytest.raises(RuntimeError, match="mask"):
        torch.ops.compresslib.distill_kl(student, teacher, mask, 1.0, 1, "sum")


def test_self_check(device):
    kl.self_check(torch.device(device))


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "reduction"), [(2, "mean"), (1, "none")])
def test_opcheck(device, dim, reduction):
    student, teacher = pair(3, 4, 4, device=device)
    rest = (torch.rand(3, 4, device=device) < 0.7, 2.0, dim, reduction)
    ops = torch.ops.compresslib
    loss, statistics = ops.distill_kl(student, teacher, *rest)
    torch.library.opcheck(
        ops.distill_kl_backward, (loss, statistics, student, teacher, *rest, True, False)
    )
    torch.library.opcheck(
        ops.distill_kl, (student.requires_grad_(), teacher.requires_grad_(), *rest)
    )


@pytest.mark.slow
def test_compiles_whole_at_two_batch_sizes(device):
    compiled = torch.compile(distill_kl, fullgraph=True)
    for batch, temperature in [(3, 2.0), (5, 3.0)]:
        mask = torch.rand(batch, 7, device=device) < 0.7
        check(*pair(batch, 40, 7, device=device), temperature, dim=1, mask=mask, function=compiled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "dim"),
    [("unaligned", 1), ("unaligned", -1), ("channels-last", 1), ("all but the last row", -1)],
)
def test_nothing_but_the_gradient_takes_memory_per_logit(layout, dim):
    student, teacher = map(LAYOUTS[layout], pair(2, 300, 4, 300, device="cpu"))
    teacher = teacher.bfloat16() if layout == "unaligned" else teacher
    student.requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(distill_kl(student, teacher, dim=dim), student)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert student.nbytes <= allocated < 1.1 * student.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1100, 4001), (300_000, 7), (5, 300, 2001)], ids=str)
def test_enough_work_for_every_thread(device, shape):
    student, teacher = pair(*shape, device=device)
    mask = torch.rand(shape[:1] + shape[2:], device=device) < 0.9
    check(student, teacher, dim=1, mask=mask, tolerance=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 70_000), (1, 5000, 70)], ids=str)
def test_the_number_of_threads_changes_no_bit(shape):
    logits, threads = pair(*shape, device="cpu"), torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(run(distill_kl, *logits, dim=1))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_large_gradients_reuse_only_memory_that_was_freed():
    student, teacher = pair(600, 8000, device="cpu")
    held = run(distill_kl, student, teacher)
    copies = [result.clone() for result in held]
    for rows in (600, 550, 600):
        results = run(distill_kl, teacher[:rows], student[:rows], reduction="sum")
        expected = student[:rows].softmax(1).neg_().add_(teacher[:rows].softmax(1))
        torch.testing.assert_close(results[1], expected)
    torch.testing.assert_close(held, copies, rtol=0, atol=0)


@pytest.mark.slow
def test_offsets_beyond_32_bits(device):
    # Only the pages that are touched take memory on a CPU.
    storage = torch.empty(2**31 + 2000, dtype=torch.bfloat16, device=device)
    student, teacher = (storage.as_strided((2, 1000), (2**31, 1), start) for start in (0, 1000))
    check(student.normal_(), teacher.normal_(), reduction="none")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**14 + 1, 2**17), (2**12 + 1, 2**9, 2**10)], ids=str)
def test_over_2_to_the_31_logits(shape):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    student, teacher = torch.randn(2, *shape, device="cuda", dtype=torch.bfloat16)
    results = run(distill_kl, student, teacher, dim=1, reduction="none")
    expected = run(distill_kl, student[-2:], teacher[-2:], dim=1, reduction="none")
    torch.testing.assert_close(tuple(result[-2:] for result in results), expected)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2000, 32_000), (4, 32_000, 500)], ids=str)
def test_nothing_but_the_gradient_takes_gpu_memory_per_logit(shape):
    student, teacher = torch.randn(2, *shape, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(distill_kl(student.requires_grad_(), teacher, dim=1), student)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * student.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(300, 100), (3, 50_000)], ids=str)
def test_a_side_stream_and_graph_replay(shape):
    student, teacher = pair(*shape, device="cuda")
    mask = torch.arange(shape[0], device="cuda") != 1
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        check(student, teacher, mask=mask)
    with torch.cuda.graph(graph):
        results = run(distill_kl, student, teacher, mask=mask)
    student.normal_()
    graph.replay()
    expected = run(distill_kl, student, teacher, mask=mask)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu():
    check(*pair(3, 50_000, device="cuda:1"))
