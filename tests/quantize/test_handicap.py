import pytest

from compresslib.quantize.allocation import handicap
from compresslib.quantize.methods import PQ


@pytest.mark.parametrize(
    ("method", "side", "slower"),
    [
        (PQ(1, 256), 768, True),
        (PQ(2, 256), 256, True),
        (PQ(1, 256), 4096, False),
        (PQ(1, 16), 256, False),
        (PQ(4, 256), 768, False),
    ],
    ids=str,
)
def test_a_shape_that_is_slower_than_dense_pays_more(method, side, slower):
    assert (handicap(method, False, side**2) > handicap(method, False)) == slower
    assert handicap(method, True, side**2) == handicap(method, True)
