import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compresslib import ops
from compresslib.ops.assign import self_check


def distances(points, centroids, metric=None):
    offsets = points.double().cpu()[:, None] - centroids.double().cpu()
    return (offsets * (offsets if metric is None else offsets @ metric.double().cpu())).sum(-1)


def assert_nearest(indices, points, centroids, metric=None):
    """Judged by distance, since rounding may settle a near tie either way."""
    table = distances(points, centroids, metric)
    excess = table.gather(1, indices.cpu()[:, None])[:, 0] - table.amin(1)
    assert (excess <= 1e-5 * table.quantile(0.25, 1) + 1e-6).all()


def gram(width, device):
    factor = torch.randn(width, width, device=device)
    return factor @ factor.T / width + 0.05 * torch.eye(width, device=device)


def sweep_inputs(rows, blocks, width, count, device):
    columns = blocks * width
    return (
        torch.randn(rows, columns, device=device),
        torch.randn(count, width, device=device),
        torch.randn(columns, columns, device=device) / columns**0.5,
        torch.stack([gram(width, device) for _ in range(blocks)]),
    )


@given(
    count=st.integers(1, 700),
    width=st.integers(1, 40),
    centroids=st.integers(1, 150),
    with_metric=st.booleans(),
)
def test_any_shape(device, count, width, centroids, with_metric):
    torch.manual_seed(count)
    arguments = [torch.randn(n, width, device=device) for n in (count, centroids)]
    arguments.append(gram(width, device) if with_metric else None)
    assert_nearest(ops.assign(*arguments), *arguments)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 9, 12, 16, 18, 24, 32, 33, 130])
def test_each_width_with_a_table_of_several_tiles(device, width):
    points = torch.randn(131, width, device=device)
    centroids = torch.randn(7000 // (width + 1), width, device=device)
    assert_nearest(ops.assign(points, centroids), points, centroids)


def test_ties_go_to_the_lowest_index(device):
    centroids = torch.randn(5, 4, device=device).repeat(20, 1)
    assert ops.assign(centroids, centroids).tolist() == [0, 1, 2, 3, 4] * 20


def test_far_from_the_origin_and_beside_outliers(device):
    points, centroids = (torch.randn(n, 4, device=device) + 1000 for n in (500, 64))
    centroids[0], centroids[1:40] = 1e7, centroids[1:40] + 1e4
    assert_nearest(ops.assign(points, centroids), points, centroids)


@pytest.mark.parametrize("width", [4, 8, 9, 18])
def test_centroids_closer_than_sixteen_bits_can_tell(device, width):
    points = torch.randn(64, width, device=device)
    nudge = torch.nn.functional.normalize(torch.randn_like(points)) * 0.003 * width**0.5
    centroids = torch.cat([points + nudge, points])
    assert ops.assign(points, centroids).tolist() == list(range(64, 128))


def test_singular_and_asymmetric_metrics(device):
    points, centroids = torch.randn(300, 3, device=device), torch.randn(40, 3, device=device)
    metric = torch.tensor([[1.0, 1, 0], [-1, 2, 0], [0, 0, 0]], device=device)
    assert_nearest(ops.assign(points, centroids, metric), points, centroids, metric)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("count", [19, 70])
def test_a_bad_point_or_centroid_harms_no_other(device, bad, count):
    points, centroids = torch.randn(70, 4, device=device), torch.randn(count, 4, device=device)
    expected = ops.assign(points, centroids[1:]) + 1
    points[3, 1] = centroids[0, 2] = bad
    found = ops.assign(points, centroids)
    assert 0 <= found[3] < count
    found[3] = expected[3]
    assert torch.equal(found, expected)


@pytest.mark.parametrize("shape", [(0, 4), (4,), (2, 3, 4), (2, 0, 4)])
def test_leading_dimensions(device, shape):
    indices = ops.assign(torch.randn(shape, device=device), torch.randn(5, 4, device=device))
    assert indices.shape == shape[:-1]
    assert indices.dtype == torch.int64


def test_strided_transposed_and_unaligned(device):
    centroids = torch.randn(4, 33, device=device).T
    data = torch.randn(801, device=device)
    for points in data[:800].view(100, 8)[:, ::2], data[:800].view(4, -1).T, data[1:].view(-1, 4):
        assert_nearest(ops.assign(points, centroids), points, centroids)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(device, dtype):
    points, centroids = (torch.randn(n, 6, device=device, dtype=dtype) for n in (200, 30))
    assert_nearest(ops.assign(points, centroids), points, centroids)


@pytest.mark.parametrize(
    ("rows", "blocks", "width", "count"),
    [(1, 1, 1, 1), (19, 140, 1, 16), (70, 17, 9, 300), (5, 40, 4, 7), (3, 2, 150, 20)],
)
def test_feedback_makes_the_best_choice_at_each_block(device, rows, blocks, width, count):
    weights, centroids, feedback, metrics = sweep_inputs(rows, blocks, width, count, device)
    indices = ops.assign_with_feedback(weights, centroids, feedback, metrics)
    errors = (weights - centroids[indices].flatten(1)).double()
    for block in range(blocks):
        start, columns = block * width, slice(block * width, (block + 1) * width)
        moved = weights[:, columns] + errors[:, :start] @ feedback[:start, columns].double()
        assert_nearest(indices[:, block], moved, centroids, metrics[block])


@pytest.mark.parametrize(
    ("count", "width", "clusters"), [(0, 3, 4), (19, 1, 50), (40_000, 2, 16), (3000, 9, 2048)]
)
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_cluster_sums_are_right_and_repeatable(device, count, width, clusters, scale):
    points = torch.randn(count, width, device=device) * scale
    indices = torch.randint(clusters, (count,), device=device)
    for weights in None, torch.rand(count, device=device):
        sums, totals = ops.cluster_sums(points, indices, clusters, weights)
        exact_sums, exact_totals = ops.cluster_sums(points.double(), indices, clusters, weights)
        torch.testing.assert_close(sums.double(), exact_sums, rtol=1e-5, atol=1e-5 * scale)
        torch.testing.assert_close(totals, exact_totals.float())
        assert torch.equal(sums, ops.cluster_sums(points, indices, clusters, weights)[0])


def test_cluster_sums_skip_stray_indices_and_show_nan(device):
    points = torch.tensor([[1.0], [2], [4], [8]], device=device)
    indices = torch.tensor([0, -1, 2, 1], device=device)
    assert ops.cluster_sums(points, indices, 2)[0].tolist() == [[1], [8]]
    assert ops.cluster_sums(points.double(), indices, 2)[0].tolist() == [[1], [8]]
    points[0] = torch.nan
    assert ops.cluster_sums(points, indices, 2)[0][0].isnan()


def test_errors_name_the_cause(device):
    points, centroids = torch.randn(5, 4, device=device), torch.randn(3, 4, device=device)
    with pytest.raises(ValueError, match=r"\(5, 4\).*\(3, 2\)"):
        ops.assign(points, centroids[:, :2])
    with pytest.raises(ValueError, match=r"non-empty.*\(0, 4\)"):
        ops.assign(points, centroids[:0])
    with pytest.raises(ValueError, match=r"metric must have shape \(4, 4\), not \(3, 4\)"):
        ops.assign(points, centroids, centroids)
    with pytest.raises(TypeError, match=r"points .* torch\.int64"):
        ops.assign(points.long(), centroids)
    with pytest.raises(TypeError, match=r"points .* not list"):
        ops.assign(points.tolist(), centroids)
    with pytest.raises(ValueError, match="centroids is on meta"):
        ops.assign(points, centroids.to("meta"))
    with pytest.raises(RuntimeError, match=r"points must have shape \(5, 2\), not \(5, 4\)"):
        torch.ops.compresslib.assign(points, centroids[:, :2].contiguous(), None)


def every_op(weights, centroids, feedback, metrics):
    points = weights.view(-1, centroids.shape[1])
    indices = ops.assign(points, centroids, metrics[0])
    swept = ops.assign_with_feedback(weights, centroids, feedback, metrics)
    return indices, swept, *ops.cluster_sums(points, indices, len(centroids))


def test_autocast_and_gradients_change_nothing(device):
    inputs = sweep_inputs(9, 40, 4, 20, device)
    with torch.autocast(device):
        results = every_op(*(tensor.clone().requires_grad_() for tensor in inputs))
    assert not any(result.requires_grad for result in results)
    torch.testing.assert_close(results, every_op(*inputs), rtol=0, atol=0)


def test_self_check(device):
    self_check(torch.device(device))


@pytest.mark.slow
def test_opcheck(device):
    weights, centroids, feedback, metrics = sweep_inputs(9, 3, 4, 20, device)
    points, native = weights.view(-1, 4), torch.ops.compresslib
    torch.library.opcheck(native.assign, (points, centroids, metrics[0]))
    torch.library.opcheck(native.assign_sweep, (weights, weights + 1, feedback, metrics, centroids))
    torch.library.opcheck(native.cluster_sums, (points, ops.assign(points, centroids), 20, None))


@pytest.mark.slow
def test_compiles_whole(device):
    compiled = torch.compile(every_op, fullgraph=True)
    for rows in 9, 14:
        inputs = sweep_inputs(rows, 40, 4, 20, device)
        torch.testing.assert_close(compiled(*inputs), every_op(*inputs))


@pytest.mark.gpu
def test_side_stream_and_graph_replay():
    inputs, fresh = (sweep_inputs(300, 40, 4, 256, "cuda") for _ in range(2))
    expected = every_op(*fresh)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        aside = every_op(*fresh)
    with torch.cuda.graph(graph, stream=stream):
        replayed = every_op(*inputs)
    for captured, values in zip(inputs, fresh, strict=True):
        captured.copy_(values)
    graph.replay()
    torch.testing.assert_close((aside, replayed), (expected, expected))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu():
    inputs = sweep_inputs(30, 40, 4, 64, "cuda:0")
    second = every_op(*(tensor.to("cuda:1") for tensor in inputs))
    torch.testing.assert_close(second, every_op(*inputs), check_device=False)


@pytest.mark.slow
@pytest.mark.gpu
def test_over_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    points = torch.randn(2**27 + 1000, 16, device="cuda")
    centroids = torch.randn(8, 16, device="cuda")
    indices = ops.assign(points, centroids)
    assert_nearest(indices[-2000:], points[-2000:], centroids)
    indices[:-2000] = 8
    sums = ops.cluster_sums(points, indices, 8)[0]
    expected = ops.cluster_sums(points[-2000:], indices[-2000:], 8)[0]
    torch.testing.assert_close(sums, expected, rtol=1e-4, atol=1e-4)
