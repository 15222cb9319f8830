"""Recognize a metric state of an earlier format version."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._engine.layout import VERSION_SLOT


def is_version_1(state: Any) -> bool:
    """Return whether `state` is a flat metric state of format version 1."""
    return isinstance(state, Tensor) and state.dim() == 1 and len(state) > 0 and int(state[VERSION_SLOT]) == 1
