"""Plain inference goes past the dispatcher, but nothing that watches the dispatcher may notice."""

import sys
import warnings

import pytest
import torch
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from compresslib.nn import BinaryConv2d, BinaryLinear, CodebookConv2d, CodebookLinear
from compresslib.ops._backends import DIRECT_FUNCTIONS

LAYERS = {
    "codebook_linear": lambda: CodebookLinear(6, 4),
    "codebook_conv2d": lambda: CodebookConv2d(3, 4, 3),
    "binary_linear": lambda: BinaryLinear(6, 4, frozen=True),
    "binary_conv2d": lambda: BinaryConv2d(3, 4, 3, activations=True, frozen=True),
}
pytestmark = [pytest.mark.parametrize("name", LAYERS), pytest.mark.usefixtures("natively")]


@pytest.fixture
def layer(name):
    return LAYERS[name]().requires_grad_(False)


@pytest.fixture
def input():
    return torch.randn(2, 3, 5, 6)


def test_plain_inference_is_direct_and_keeps_no_references(name, layer, input, monkeypatch):
    if name not in DIRECT_FUNCTIONS:
        pytest.skip("needs torch 2.16 and Python's headers")
    function, outputs = DIRECT_FUNCTIONS[name], []
    monkeypatch.setitem(DIRECT_FUNCTIONS, name, lambda *args: outputs.append(function(*args)))
    references = sys.getrefcount(input), input._use_count()
    dispatched = layer(input)
    assert torch.equal(outputs[0], dispatched)
    assert (sys.getrefcount(outputs[0]), outputs[0]._use_count()) == (2, 1)
    assert (sys.getrefcount(input), input._use_count()) == references


def test_modes_and_subclasses_see_the_op(name, layer, input):
    seen = []

    def note(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    watchers = [
        type("Watcher", (TorchFunctionMode,), {"__torch_function__": note}),
        type("Watcher", (TorchDispatchMode,), {"__torch_dispatch__": note}),
    ]
    for watcher in watchers:
        with watcher():
            layer(input)
    subclass = type("Watched", (torch.Tensor,), {"__torch_function__": classmethod(note)})
    layer(input.as_subclass(subclass))
    layer._parameters["scales"] = layer.scales.as_subclass(subclass)
    layer(input)
    assert seen.count(f"compresslib.{name}.default") == 4


def test_the_profiler_sees_the_op(name, layer, input):
    with torch.autograd.profiler.profile() as profile:
        layer(input)
    assert f"compresslib::{name}" in [event.name for event in profile.function_events]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_the_tracer_sees_the_op(layer, input):
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(layer, input)
    assert torch.equal(traced(-input), layer(-input))


@pytest.mark.parametrize("learner", ["input", "scales", "bias"])
def test_any_tensor_that_needs_a_gradient_gets_one(layer, input, learner):
    tensor = (input if learner == "input" else getattr(layer, learner)).requires_grad_()
    layer(input).sum().backward()
    assert tensor.grad.abs().sum() > 0


def test_lazy_tensors_are_resolved(layer, input):
    assert torch.equal(layer(input._neg_view()), layer(-input))
    assert torch.equal(layer(torch._efficientzerotensor(input.shape)), layer(0 * input))


def test_autocast_is_followed(layer, input):
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(input).dtype == torch.bfloat16


def test_a_pruned_parameter_is_found(layer, input):
    expected = layer(input) - layer.bias.view(-1, *[1] * (len(layer.weight_shape) - 2))
    prune.l1_unstructured(layer, "bias", 1.0)
    torch.testing.assert_close(layer(input), expected)
