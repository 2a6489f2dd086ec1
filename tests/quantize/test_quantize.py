import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compresslib import PQ, Dense, ops
from compresslib.quantize.allocation import BLOCK_ALIGNMENT, Option, choose, menu, predict
from compresslib.quantize.kmeans import kmeans
from compresslib.quantize.moments import Moments
from compresslib.quantize.objective import Objective
from compresslib.quantize.pq import quantize


@pytest.mark.parametrize("centred", [True, False])
def test_moments_match_float64_far_from_the_origin(centred):
    rows, moments = torch.randn(5000, 403) + 300, Moments(400, 400, 3, torch.device("cpu"))
    for part in rows.split(700):
        moments.add(part.clone(), 1)
    moments.finish(centred)
    exact = rows.double() - centred * rows.double().mean(0)
    exact = (exact.T @ exact / 5000).float()
    torch.testing.assert_close(moments.inputs[0], exact[:400, :400])
    torch.testing.assert_close(moments.cross, exact[400:, :400])
    torch.testing.assert_close(moments.output_variance, exact[400:, 400:].trace())


def test_kmeans_nears_the_optimal_gaussian_quantizer_and_covers_an_outlier():
    points = torch.randn(100_000, 1)
    points[0] = 300
    centroids = kmeans(points, torch.ones(100_000), torch.eye(1), 17, torch.Generator())
    # Lloyd and Max's 16 levels leave 0.0095.
    assert (points - centroids[ops.assign(points, centroids)]).square().mean() < 0.0115


def test_feedback_and_refits_each_lower_the_loss():
    factor = torch.randn(96, 96) * 0.93 ** torch.arange(96)
    weight, hessian = torch.randn(64, 96), factor @ factor.T
    objective = Objective(weight, [hessian / hessian.diagonal().mean()], 0.01)
    blind, swept, refitted = (
        objective.relative_error(
            quantize(goal, PQ(4, 16), torch.Generator(), rounds=rounds).decode(96)
        )
        for goal, rounds in ((Objective(weight), 0), (objective, 0), (objective, 4))
    )
    assert refitted < 0.98 * swept < 0.6 * blind


@given(
    rows=st.integers(1, 3000), channels=st.integers(1, 600), size=st.sampled_from([1, 3, 7, 9, 49])
)
def test_menus_stay_between_their_trials(rows, channels, size):
    trials, shapes = menu(rows, channels * size, size, 0.44)
    assert set(trials) <= set(shapes)
    for shape in shapes:
        assert 0.44 <= trials[0].rate <= shape.rate <= trials[-1].rate
        assert shape.centroids * 16 <= rows * shape.blocks(channels * size)
        assert BLOCK_ALIGNMENT % shape.block == 0


def test_prediction_is_geometric_between_trials():
    assert predict(PQ(4, 256), {PQ(8, 256): 8.0, PQ(2, 256): 1.0}) == pytest.approx(4)


@given(budget=st.integers(40, 400))
def test_choice_is_near_the_best_combination(budget):
    menus = [
        [Option(Dense(), size * bits, weight * 2.0**-bits) for bits in range(1, 9)]
        for size, weight in ((5, 3), (11, 1), (20, 9))
    ]
    feasible = (c for c in itertools.product(*menus) if sum(o.bytes for o in c) <= budget)
    chosen = choose(menus, budget)
    assert sum(option.bytes for option in chosen) <= budget
    assert sum(o.loss for o in chosen) <= 1.35 * min(sum(o.loss for o in c) for c in feasible)
