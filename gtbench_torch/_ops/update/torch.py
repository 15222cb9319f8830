"""Update with tensor operations."""

from __future__ import annotations

import functools

from torch import Tensor

from ..count.columns import Program
from ..count.partitions import count_in_partitions
from ..count.torch import count
from ..encode.torch import encode
from ..encode.types import Batch
from .host import update_on_host


def update(batch: Batch, program: Program, state: Tensor, error_slot: int) -> bool:
    return update_on_host(
        encode, count, functools.partial(count_in_partitions, count), batch, program, state, error_slot
    )
