"""The steps of product quantization: nearest centroids, error feedback and cluster sums.

Their results are choices and statistics, so none of them carries a gradient.
"""

import torch
from torch import Tensor

from ._registry import check_floating, check_same_device, define

PANEL_COLUMNS = 128
_REFERENCE_SCORES = 1 << 22


def assign_reference(points: Tensor, centroids: Tensor, metric: Tensor | None = None) -> Tensor:
    indices = []
    for chunk in points.split(max(1, _REFERENCE_SCORES // centroids.numel())):
        offsets = chunk[:, None] - centroids
        distances = (offsets * (offsets if metric is None else offsets @ metric)).sum(-1)
        indices.append(distances.nan_to_num(torch.inf, torch.inf).argmin(1))
    return torch.cat(indices)


def sweep_reference(
    weights: Tensor, targets: Tensor, feedback: Tensor, metrics: Tensor, centroids: Tensor
) -> tuple[Tensor, Tensor]:
    width = centroids.shape[1]
    errors = torch.zeros_like(weights)
    indices = []
    for block, metric in enumerate(metrics):
        columns = slice(block * width, (block + 1) * width)
        moved = targets[:, columns] + errors @ feedback[:, columns]
        indices.append(assign_reference(moved, centroids, metric))
        errors[:, columns] = weights[:, columns] - centroids[indices[-1]]
    return torch.stack(indices, 1), errors


def cluster_sums_reference(
    points: Tensor, indices: Tensor, clusters: int, weights: Tensor | None = None
) -> Tensor:
    terms = torch.nn.functional.pad(points, (0, 1), value=1)
    if weights is not None:
        terms = terms * weights[:, None]
    strays_last = indices.where((indices >= 0) & (indices < clusters), clusters)
    return terms.new_zeros(clusters + 1, terms.shape[1]).index_add_(0, strays_last, terms)[:-1]


_assign = define(
    "assign(Tensor points, Tensor centroids, Tensor? metric) -> Tensor",
    assign_reference,
    lambda points, centroids, metric: points.new_empty(points.shape[0], dtype=torch.int64),
)
_sweep = define(
    "assign_sweep(Tensor weights, Tensor targets, Tensor feedback, Tensor metrics,"
    " Tensor centroids) -> (Tensor, Tensor)",
    sweep_reference,
    lambda weights, targets, feedback, metrics, centroids: (
        weights.new_empty(weights.shape[0], metrics.shape[0], dtype=torch.int64),
        weights.new_empty(weights.shape),
    ),
)
_cluster_sums = define(
    "cluster_sums(Tensor points, Tensor indices, int clusters, Tensor? weights) -> Tensor",
    cluster_sums_reference,
    lambda points, indices, clusters, weights: points.new_empty(clusters, points.shape[1] + 1),
)


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def _working_dtype(**tensors: Tensor | None) -> torch.dtype:
    check_floating(**tensors)
    check_same_device(**tensors)
    doubles = any(t is not None and t.dtype == torch.float64 for t in tensors.values())
    return torch.float64 if doubles else torch.float32


def _check_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")


def _check_centroids(centroids: Tensor) -> None:
    if centroids.dim() != 2 or centroids.numel() == 0:
        raise ValueError(f"centroids must be a non-empty matrix, not {tuple(centroids.shape)}")


def assign(points: Tensor, centroids: Tensor, metric: Tensor | None = None) -> Tensor:
    """The index of the nearest of `centroids` (k, d) to each of `points` (..., d), as int64.

    The squared distance is (x - c) @ metric @ (x - c), or Euclidean without a metric. Ties go to
    the lowest index. A point that holds a NaN gets index 0.

    In float32, squared distances are told apart to about 1e-6 of a point's squared distance from
    the middle of the data. For tight groups that lie thousands of widths apart, pass float64.
    """
    dtype = _working_dtype(points=points, centroids=centroids, metric=metric)
    _check_centroids(centroids)
    width = centroids.shape[1]
    if points.dim() == 0 or points.shape[-1] != width:
        raise ValueError(
            f"points {tuple(points.shape)} and centroids {tuple(centroids.shape)} "
            "must agree in their last dimension"
        )
    _check_shape("metric", metric, width, width)
    indices = (assign_reference if dtype == torch.float64 else _assign)(
        _plain(points, dtype).view(-1, width),
        _plain(centroids, dtype),
        None if metric is None else _plain(metric, dtype),
    )
    return indices.view(points.shape[:-1])


def assign_with_feedback(
    weights: Tensor, centroids: Tensor, feedback: Tensor, metrics: Tensor
) -> Tensor:
    """Indices (rows, blocks) for `weights` (rows, blocks * d), chosen from left to right.

    Block j takes the centroid nearest under `metrics[j]` to its columns of
    `weights + errors @ feedback`, where `errors` is the weights less their centroids in the blocks
    before j, and zero from j on.
    """
    dtype = _working_dtype(weights=weights, centroids=centroids, feedback=feedback, metrics=metrics)
    _check_centroids(centroids)
    width = centroids.shape[1]
    if weights.dim() != 2 or weights.shape[1] % width or weights.shape[1] == 0:
        raise ValueError(f"weights {tuple(weights.shape)} must be rows of whole blocks of {width}")
    columns = weights.shape[1]
    _check_shape("feedback", feedback, columns, columns)
    _check_shape("metrics", metrics, columns // width, width, width)
    weights, centroids, feedback, metrics = (
        _plain(tensor, dtype) for tensor in (weights, centroids, feedback, metrics)
    )

    # The kernel feeds back within a panel; between panels a matrix product is faster.
    sweep = sweep_reference if dtype == torch.float64 else _sweep
    step = max(1, PANEL_COLUMNS // width) * width
    errors = torch.empty_like(weights)
    indices = []
    with torch.autocast(weights.device.type, enabled=False):
        for start in range(0, columns, step):
            panel = slice(start, start + step)
            found, errors[:, panel] = sweep(
                weights[:, panel].contiguous(),
                torch.addmm(weights[:, panel], errors[:, :start], feedback[:start, panel]),
                feedback[panel, panel].contiguous(),
                metrics[start // width : (start + step) // width],
                centroids,
            )
            indices.append(found)
    return torch.cat(indices, 1)


def cluster_sums(
    points: Tensor, indices: Tensor, clusters: int, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each cluster's weighted sum of `points` (n, d), and its total weight: the centroid update.

    Unlike `index_add_` on a GPU, it gives the same bits on every run. Indices out of range are
    skipped. A NaN spoils its own cluster's sum, and on a GPU those of the others too.
    """
    dtype = _working_dtype(points=points, weights=weights)
    check_same_device(points=points, indices=indices)
    if indices.is_floating_point():
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    if points.dim() != 2:
        raise ValueError(f"points must be a matrix, not {tuple(points.shape)}")
    _check_shape("indices", indices, points.shape[0])
    _check_shape("weights", weights, points.shape[0])
    totals = (cluster_sums_reference if dtype == torch.float64 else _cluster_sums)(
        _plain(points, dtype),
        _plain(indices, torch.int64),
        clusters,
        None if weights is None else _plain(weights, dtype),
    )
    return totals[:, :-1], totals[:, -1]


def self_check(device: torch.device) -> None:
    """Compare the kernels with their references, on whole numbers so that no tie is blurred."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, bound: int = 9) -> Tensor:
        return torch.randint(-bound, bound + 1, shape, generator=generator).float().to(device)

    for width in 3, 40, 9:  # a GPU has a kernel for each
        points, centroids = draw(999, width), draw(100, width)
        metric = draw(width, bound=2).abs().add(1).diag()
        indices = assign(points, centroids, metric)
        torch.testing.assert_close(indices, assign(points.double(), centroids, metric))
    sums = cluster_sums(points, indices, 100)[0]
    torch.testing.assert_close(sums.double(), cluster_sums(points.double(), indices, 100)[0])
    weights, rest = draw(70, 36), (centroids, draw(36, 36, bound=1), metric.expand(4, 9, 9))
    torch.testing.assert_close(
        assign_with_feedback(weights, *rest), assign_with_feedback(weights.double(), *rest)
    )
