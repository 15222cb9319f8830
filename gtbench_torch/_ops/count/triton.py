"""Run a program's generated kernels. The number of runs stays on the device."""

from __future__ import annotations

import functools
import hashlib
import linecache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ..._errors import make_value_error
from .. import triton_launch
from ..runs import is_scored
from ..triton_launch import Kernel, Queue, get_current_queue, supports_inline_ptx
from . import triton_steps
from .columns import Column, Program
from .triton_source import KernelSource
from .widths import MAX_RUNS

#: About the number of multiprocessors of a large GPU.
_MAX_BLOCKS = 128


class CompiledProgram:
    """The generated Triton kernels of one program."""

    def __init__(self, program: Program) -> None:
        self._source = source = KernelSource(program)
        # Triton reads a kernel's source through `inspect`, which uses `linecache`.
        filename = f"<gtbench_torch kernels {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
        linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
        namespace: dict[str, Any] = {**vars(triton_steps), "__name__": __name__, "tl": tl}
        exec(compile(source.text, filename, "exec", dont_inherit=True), namespace)
        self._kernels = [Kernel(namespace[name], registers=255) for name in source.kernels]
        self._copied_cells = triton_steps.COPY_COUNT.value * len(source.slots)
        self._slots = functools.cache(lambda device: torch.tensor([*source.slots, 0], dtype=torch.int32, device=device))

    def get_run_capacity(self, row_count: int) -> int:
        """Return how many runs fit a partition, with their scratch memory and the padding of `row_count` rows."""
        partition_bytes = triton_launch.TILING.partition_bytes
        free_bytes = partition_bytes - min(8 * row_count, partition_bytes // 2) - 8 * _MAX_BLOCKS * self._copied_cells
        return min(max(free_bytes, 0) * 2 // (16 + self._source.pair_bytes), MAX_RUNS)

    def launch(
        self, queue: Queue | None, runs: Tensor, row_count: int, totals: Tensor, sequence_counts: Tensor | None = None
    ) -> tuple[Tensor, Tensor, int]:
        """Add to `totals` the counts of the `runs[0]` runs in `runs[1:]`, which come from `row_count` rows.

        `sequence_counts` holds the number of sequences that start before each run. Only `earlier_sequences` reads it.

        Returns:
            The arguments of `outputs`: the block headers, the scratch memory, and its capacity in pairs of runs.
        """
        source = self._source
        device = totals.device
        # With two blocks for each row, rows of similar size seldom share a block.
        block_count = min(2 * row_count, _MAX_BLOCKS)
        pair_count = (runs.shape[0] // 2 + block_count) // 8 * 8 + 8
        headers = torch.empty(block_count, source.header_size, dtype=torch.int32, device=device)
        scratch = torch.empty(source.pair_bytes * pair_count + 1, dtype=torch.uint8, device=device)
        copies = torch.empty(block_count * self._copied_cells + 1, dtype=torch.int64, device=device)
        slots = self._slots(device)
        if sequence_counts is None:
            sequence_counts = slots  # a placeholder of the same dtype, never read
        use_ptx = supports_inline_ptx(queue)
        for kernel in self._kernels:
            kernel(
                queue, None, block_count,
                runs=runs, sequence_counts=sequence_counts, headers=headers, scratch=scratch, copies=copies,
                slots=slots, totals=totals,
                pair_count=pair_count, min_group_size=triton_launch.TILING.group, PTX=use_ptx,
            )  # fmt: skip
        return headers, scratch, pair_count

    def read_outputs(self, headers: Tensor, scratch: Tensor, pair_count: int) -> list[np.ndarray]:
        """Read the program's outputs from the `headers` and `scratch` of `launch`, concatenated over all blocks."""
        source = self._source
        host_headers = headers.cpu().numpy().astype(np.int64)
        (active_blocks,) = host_headers[:, 1].nonzero()

        @functools.cache
        def get_row_indices(table: Any) -> Tensor:
            row_counts = host_headers[active_blocks, 1 + source.program.tables[table]]
            starts = (host_headers[active_blocks, 0] // 2 + active_blocks) * source.get_rows_per_pair(table)
            row_indices = np.arange(row_counts.sum()) + np.repeat(
                starts - np.cumsum(row_counts) + row_counts, row_counts
            )
            return torch.from_numpy(row_indices).to(scratch.device)

        def read_column(column: Column) -> Tensor:
            values = scratch[source.offsets[column] * pair_count : -1]
            return values.view(torch.int32 if column in source.narrow else torch.int64)[
                get_row_indices(column.table)
            ].long()

        columns = [read_column(column) for column in source.program.outputs]
        return np.split(torch.cat(columns).cpu().numpy(), np.cumsum([len(column) for column in columns[:-1]]))


get_compiled_program = functools.cache(CompiledProgram)


def count(program: Program, runs: Tensor, totals: Tensor) -> list[np.ndarray]:
    """Add the counts of `program` on `runs`, which are on the host, to `totals`, and return its outputs."""
    if len(runs) > MAX_RUNS:
        raise make_value_error(
            "the batch has {:,} runs, but {backend} takes {:,} at most", len(runs), MAX_RUNS, backend="triton"
        )
    compiled_program = get_compiled_program(program)
    packed_runs = runs.numpy()
    device = totals.device
    scored = is_scored(packed_runs)
    started_counts = np.cumsum(np.diff(scored, prepend=False) & scored, dtype=np.int32)
    sequence_counts = torch.from_numpy(np.append(np.int32(0), started_counts)).to(device)
    run_buffer = torch.from_numpy(np.append(len(packed_runs), packed_runs)).to(device)
    with torch.cuda.device_of(totals):  # Triton launches on the current device
        buffers = compiled_program.launch(
            get_current_queue(), run_buffer, int(started_counts.max(initial=1)), totals, sequence_counts
        )
    return compiled_program.read_outputs(*buffers) if program.outputs else []
