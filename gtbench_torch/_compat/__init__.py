"""Load what earlier releases stored. No other module depends on their module paths, pickles or states.

Their pickles name private modules. Each file here lists the removed ones in ``FORMER_MODULES``, with a replacement for
each name in them: a current public name, or a callable that converts the stored form to the current one.
"""

from __future__ import annotations

import pkgutil
import sys
import types
from typing import Any

import torch

from .._engine.family_names import EvalMetrics
from .._labels import LabelConfig
from . import data, metrics, reports

_PACKAGE = "gtbench_torch"
_FORMER_PACKAGES = ("_annotation", "_counting", "_families", "_stitching")


class _FormerModule(types.ModuleType):
    """A module that only pickles still name."""

    def __init__(self, path: str, names: dict[str, Any]) -> None:
        super().__init__(f"{_PACKAGE}.{path}")
        self._names = names

    def __getattr__(self, name: str) -> Any:
        if (replacement := self._names.get(name)) is None:
            raise AttributeError(name)
        return pkgutil.resolve_name(replacement) if isinstance(replacement, str) else replacement


def register_former_modules() -> None:
    """Make the former modules importable, and let ``torch.load(weights_only=True)`` open labels and family names."""
    former_modules = data.FORMER_MODULES | metrics.FORMER_MODULES | reports.FORMER_MODULES
    packages: dict[str, dict[str, Any]] = {name: {} for name in _FORMER_PACKAGES}
    for path, names in (packages | former_modules).items():
        sys.modules.setdefault(f"{_PACKAGE}.{path}", _FormerModule(path, names))
    safe_globals: list[Any] = [LabelConfig, _make_class_alias(LabelConfig, "_labels")]
    if hasattr(torch.serialization, "safe_globals"):  # torch loads enums from 2.5 on
        safe_globals += [EvalMetrics, *(_make_class_alias(EvalMetrics, path) for path in ("_suite", "metrics._suite"))]
    torch.serialization.add_safe_globals(safe_globals)


def _make_class_alias(target_class: Any, path: str) -> type:
    """Return a class in the module `path` that instantiates `target_class`, as torch allows classes by path."""
    members = {
        "__module__": f"{_PACKAGE}.{path}",
        "__new__": lambda _, *values: target_class.__new__(target_class, *values),
    }
    return type(target_class.__name__, (), members)
