"""Decode per-position scores into legal gene structures."""

from ._decoder import Decoder

__all__ = ["Decoder"]
