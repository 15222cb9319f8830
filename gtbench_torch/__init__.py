"""TorchMetrics-style metrics for the gene structures that a gene finder predicts."""

import lazy_loader

# `_report` brings `data` and `decode`. Were they lazy, two threads might each hold an import lock that the other needs.
from . import _compat
from . import _report as _report

# The public names are in __init__.pyi. Each is imported at its first use, so a command does not wait for TorchMetrics.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_compat.register_former_modules()
