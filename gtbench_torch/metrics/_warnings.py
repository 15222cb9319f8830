"""Emit each diagnostic warning once: the signs that scores are an artefact of the data."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from .._warning_categories import DiagnosticWarning
from ._sync import is_distributed_run


class WarnOnce:
    """Records the topics already warned of. Copies of a metric share it, and pickling resets it."""

    def __init__(self) -> None:
        self._emitted_topics: set[str] = set()

    def __deepcopy__(self, _memo: object) -> WarnOnce:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()

    def emit_warnings(self, topics: Mapping[str, str], process_group: Any) -> None:
        """Emit the messages of the new `topics` as one warning, on the first rank of `process_group`."""
        new_topics = {topic: text for topic, text in topics.items() if topic not in self._emitted_topics}
        self._emitted_topics.update(new_topics)
        if new_topics and is_first_rank(process_group):
            warnings.warn("\n".join(new_topics.values()), DiagnosticWarning, stacklevel=3)


def is_first_rank(group: Any) -> bool:
    # With a `dist_sync_fn`, `group` may be of any type.
    return not is_distributed_run() or dist.get_rank(group if isinstance(group, dist.ProcessGroup) else None) == 0
