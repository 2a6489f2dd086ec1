"""`ops.assign` beside faiss on the CPU, and beside torch.compile and flash-kmeans on a GPU."""

import statistics
from collections.abc import Iterator
from importlib.util import find_spec

import torch
from harness import OURS, Call, Row, main, race
from torch import Tensor

from compresslib import ops

HEADLINE = [(width, count) for width in (4, 8, 9, 18) for count in (256, 2048)]
OTHERS = [(1, 16), (2, 256), (5, 100), (13, 777), (64, 256)]


def addmm_argmin(points: Tensor, centroids: Tensor) -> Tensor:
    return torch.addmm(centroids.square().sum(1), points, centroids.T, alpha=-2).argmin(1)


def cpu_peers(points: Tensor, centroids: Tensor) -> dict[str, Call]:
    if not find_spec("faiss"):
        return {}
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatL2(points.shape[1])
    index.add(centroids.numpy())
    return {"faiss": lambda: index.search(points.numpy(), 1)[1]}


compiled_addmm_argmin = torch.compile(addmm_argmin, dynamic=True)


def cuda_peers(points: Tensor, centroids: Tensor) -> dict[str, Call]:
    peers: dict[str, Call] = {"torch.compile": lambda: compiled_addmm_argmin(points, centroids)}
    if find_spec("flash_kmeans"):
        from flash_kmeans.assign_euclid_triton import euclid_assign_triton

        norms = points.square().sum(1)[None]
        peers["flash-kmeans"] = lambda: euclid_assign_triton(points[None], centroids[None], norms)
    return peers


def search(count: int, width: int, centroid_count: int, device: str) -> Row:
    points = torch.randn(count, width, device=device)
    centroids = torch.randn(centroid_count, width, device=device)
    peers = (cuda_peers if device == "cuda" else cpu_peers)(points, centroids)
    entrants = {OURS: lambda: ops.assign(points, centroids), **peers}
    achieved = {
        name: (points - centroids[torch.as_tensor(call()).flatten()]).double().square().sum().item()
        for name, call in entrants.items()
    }
    assert achieved[OURS] <= min(achieved.values()) * (1 + 1e-6), achieved
    assert max(achieved.values()) <= achieved[OURS] * 1.01, achieved
    return race(f"assign n={count} d={width} k={centroid_count}", entrants, device)


def update(count: int, width: int, clusters: int, device: str) -> Row:
    points = torch.randn(count, width, device=device)
    indices = torch.randint(clusters, (count,), device=device)

    def with_torch() -> tuple[Tensor, Tensor]:
        sums = points.new_zeros(clusters, width).index_add_(0, indices, points)
        return sums, indices.bincount(minlength=clusters).float()

    entrants = {OURS: lambda: ops.cluster_sums(points, indices, clusters), "index_add": with_torch}
    torch.testing.assert_close(entrants[OURS](), with_torch(), rtol=1e-3, atol=1e-2)
    return race(f"cluster_sums n={count} d={width} k={clusters}", entrants, device)


def run(device: str) -> Iterator[Row]:
    count = 1_000_000 if device == "cuda" else 100_000
    ratios = []
    for shape in HEADLINE:
        yield (row := search(count, *shape, device))
        if row["peer_over_ours"]:
            ratios.append(min(row["peer_over_ours"].values()))
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    for shape in OTHERS:
        yield search(count, *shape, device)
    yield search(count // 200, 9, 256, device)
    for shape in (4, 16), (9, 256), (4, 2048):
        yield update(count, *shape, device)


if __name__ == "__main__":
    main(run)
