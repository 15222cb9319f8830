"""Score whole data sets in one call."""

from .evaluate import evaluate

__all__ = ["evaluate"]
