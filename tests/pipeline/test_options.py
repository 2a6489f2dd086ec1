import pytest
from torch import nn

from compresslib import PQ
from compresslib.pipeline.layers import find_layers
from compresslib.pipeline.options import Menu
from compresslib.pipeline.trials import Trials
from compresslib.quantize.allocation import predict


@pytest.mark.parametrize(
    ("layer", "least", "most"),
    [
        (nn.Linear(2048, 1024), 1.03, 1.1),
        (nn.Linear(512, 512), 1.1, 1.2),
        (nn.Conv2d(512, 512, 1), 0.97, 1),
    ],
)
def test_a_slow_shape_must_lose_a_little_less_to_be_chosen(layer, least, most):
    menu = Menu(find_layers(layer.requires_grad_(False))[0], 2.0)
    losses = {pq: 4.0**-pq.rate for pq in menu.to_try}
    options = {option.method: option for option in menu.options(Trials(True, losses, losses))}
    slow, fast = (options[pq].loss / predict(pq, losses) for pq in (PQ(2, 256), PQ(1, 16)))
    assert least < slow / fast < most
