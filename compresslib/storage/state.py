"""Loads a state dict that has lost its modules' versions, as a plain dict or a file does."""

from collections import OrderedDict
from typing import Any

from torch import nn

type State = dict[str, Any]


def load_state(model: nn.Module, state: State, **options: bool) -> None:
    """Without them, a module takes the state for that of an old release, or refuses it."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    model.load_state_dict(versioned, **options)
