"""Decode with Triton, in at most eight launches, with no host synchronization and none between blocks.

Rows are divided into chunks. Basis vectors give each chunk's initial score vector, so all forward passes run in
parallel. Their origins give the best path's state at each chunk boundary, so all tracebacks run in parallel too.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import triton_launch
from ..triton_launch import THREADS, get_current_queue
from .segments import get_delay_line_start
from .triton_basis import compute_transfer_matrices, propagate_basis_vectors, scan_transfer_matrices
from .triton_forward import compute_backpointers, find_boundary_states
from .triton_scores import read_scores, write_labels
from .triton_tables import CLASS_PARTS, NODE_BITS, SHARED_PARTS, DeviceGrammar, get_device_grammar
from .triton_traceback import trace_chunks
from .types import Grammar, ViterbiInputs

#: A batch that is smaller than a chunk is divided into this many, so that the first-use check has chunk boundaries.
_SMALL_BATCH_CHUNK_COUNT = 8
#: Chunks grow with a `min_intron_interior` above this: paths converge later, and score vectors take more memory.
_REFERENCE_INTRON_INTERIOR = 32
#: Bounds on the magnitude of int32 and int64 path scores: a sixteenth of their negative infinity.
_MAX_MAGNITUDE_32 = 2**25
_MAX_MAGNITUDE_64 = 2**57
#: An int32 word of ``path`` holds the gene's index within its chunk above the node, which limits the chunk length.
_MAX_CHUNK_LENGTH_32 = 2 ** (31 - NODE_BITS.value)


class _ChunkPlan(NamedTuple):
    """The division of rows into chunks, and the integer types of the buffers."""

    min_intron_interior: int
    chunk_length: int
    warmup_length: int  # the positions before a chunk over which its basis vectors are run
    state_count: int  # the length of a score vector
    origin_scale: int
    basis_type: torch.dtype
    path_type: torch.dtype


def _plan_chunks(row_count: int, length: int, grammar: Grammar, history_length: int | None = None) -> _ChunkPlan:
    """Return the chunk plan for `row_count` rows of `length` positions, or with a `history_length` for a segment."""
    # In a complete row, no path leaves a delay line that is longer than the row.
    min_intron_interior = (
        min(grammar.min_intron_interior, length) if history_length is None else grammar.min_intron_interior
    )
    donor_class_count = len(grammar.donors)
    state_count = (
        SHARED_PARTS.value + (CLASS_PARTS.value + min_intron_interior) * donor_class_count
    ) * grammar.automaton_size
    default_length = triton_launch.TILING.chunk * max(grammar.min_intron_interior / _REFERENCE_INTRON_INTERIOR, 1)
    target_length = (
        default_length
        if row_count * length > triton_launch.TILING.chunk
        else row_count * length / _SMALL_BATCH_CHUNK_COUNT
    )
    chunk_length, warmup_length = (
        math.ceil(fraction * target_length / min_intron_interior) * min_intron_interior for fraction in (1, 1 / 2)
    )

    largest_step = grammar.largest_step
    origin_scale = 1 << state_count.bit_length()
    # Very long rows with large penalties or minimum introns leave no bits for origins, which one chunk does not need.
    if chunk_length >= length or (length + (history_length or 0)) * largest_step * origin_scale >= _MAX_MAGNITUDE_64:
        chunk_length = length
        origin_scale = 1
    basis_type = (
        torch.int32
        if 2 * (default_length + grammar.min_intron_interior) * largest_step < _MAX_MAGNITUDE_32
        else torch.int64
    )
    return _ChunkPlan(
        min_intron_interior,
        chunk_length,
        warmup_length,
        state_count,
        origin_scale,
        basis_type,
        torch.int32 if chunk_length < _MAX_CHUNK_LENGTH_32 else torch.int64,
    )


class ChunkedRows:
    """The buffers and the launches for `row_count` rows of `length` positions, on the current device.

    The caller fills `codes` and `emission_scores`, and then calls `run_forward` and `run_traceback`. A segment, which
    has a `history_length`, is one row whose first score vector holds the initial scores.
    """

    def __init__(
        self, grammar: Grammar, row_count: int, length: int, device: torch.device, history_length: int | None = None
    ) -> None:
        self.grammar = grammar
        self.tables = get_device_grammar(device, grammar)
        self.queue = get_current_queue()
        self.plan = plan = _plan_chunks(row_count, length, grammar, history_length)
        self._is_continued = int(history_length is not None)
        self._row_count = row_count
        self._length = length
        self._chunk_count = -(-length // plan.chunk_length)
        self._empty = functools.partial(torch.empty, device=device)
        # By row and position, in reading direction.
        self.codes = self._empty(row_count, length, dtype=torch.uint8)
        self.emission_scores = self._empty(
            row_count, length, self.tables.emission_count, dtype=self.tables.emission_type
        )
        self._backpointers = self._empty(row_count, length, grammar.automaton_size, dtype=self.tables.backpointer_type)
        #: Until the traceback writes the path, it holds the best state at each sequence's end.
        self._path = self._empty(row_count, length, dtype=plan.path_type)
        # By row and chunk.
        self.score_vectors = self._empty(row_count, self._chunk_count, plan.state_count, dtype=torch.int64)

    def run_forward(self) -> None:
        """Write the backpointers, and each chunk's final score vector to `score_vectors`. Free `emission_scores`."""
        tables = self.tables
        plan = self.plan
        queue = self.queue
        empty = self._empty
        row_count = self._row_count
        basis_count = len(tables.basis_states)
        inner_chunk_count = row_count * (self._chunk_count - 1)
        # By chunk and basis vector. Inner chunks are all but the last of each row.
        start_scores, end_scores = (
            empty(inner_chunk_count, basis_count, plan.state_count, dtype=plan.basis_type) for _ in range(2)
        )
        transfer_matrices = empty(inner_chunk_count, basis_count, basis_count, dtype=torch.int64)
        is_representable = empty(inner_chunk_count, basis_count, dtype=torch.int32)
        coefficients = empty(inner_chunk_count, basis_count, dtype=torch.int64)

        step_arguments = get_step_arguments(
            self.grammar, tables, self.emission_scores, self.codes, plan.min_intron_interior
        )
        chunk_arguments = {
            "length": self._length,
            "chunk_length": plan.chunk_length,
            "chunk_count": self._chunk_count,
            **step_arguments,
        }
        variant = tuple(step_arguments.values())[-4:], plan.basis_type, self.emission_scores.dtype
        if inner_chunk_count:
            warp_count = -(-basis_count // (tables.width // self.grammar.automaton_size))
            propagate_basis_vectors(
                queue,
                variant,
                inner_chunk_count * warp_count,
                basis_states=tables.basis_states,
                start_scores=start_scores,
                end_scores=end_scores,
                basis_count=basis_count,
                state_count=plan.state_count,
                warmup_length=plan.warmup_length,
                **chunk_arguments,
            )
            compute_transfer_matrices(
                queue,
                (tables.width, plan.basis_type),
                inner_chunk_count * basis_count,
                start_scores=start_scores,
                end_scores=end_scores,
                transfer_matrices=transfer_matrices,
                is_representable=is_representable,
                basis_count=basis_count,
                state_count=plan.state_count,
                chunk_count=self._chunk_count,
                WIDTH=tables.width,
            )
            scan_transfer_matrices(
                queue,
                variant,
                row_count,
                start_scores=start_scores,
                end_scores=end_scores,
                transfer_matrices=transfer_matrices,
                is_representable=is_representable,
                all_coefficients=coefficients,
                score_vectors=self.score_vectors,
                is_continued=self._is_continued,
                basis_count=basis_count,
                state_count=plan.state_count,
                **chunk_arguments,
            )
        compute_backpointers(
            queue,
            (variant, plan.path_type),
            row_count * self._chunk_count,
            end_scores=end_scores,
            all_coefficients=coefficients,
            score_vectors=self.score_vectors,
            is_continued=self._is_continued,
            basis_count=basis_count,
            state_count=plan.state_count,
            origin_scale=plan.origin_scale,
            backpointers=self._backpointers,
            final_states=self._path,
            **chunk_arguments,
        )
        del self.emission_scores

    def run_traceback(
        self,
        scores: Tensor,
        reverse: Tensor | None,
        error_flags: Tensor,
        min_cds: int,
        final_state: Tensor | None,
        labels: Tensor,
    ) -> Tensor:
        """Write `labels`, and return the best path's state before each chunk, as int32 ``[rows, chunks]``."""
        grammar = self.grammar
        tables = self.tables
        plan = self.plan
        queue = self.queue
        row_count = self._row_count
        chunk_count = self._chunk_count
        coding_lengths = self._empty(row_count, chunk_count, plan.chunk_length + 1, dtype=torch.int32)
        boundary_states, separator_counts = (self._empty(row_count, chunk_count, dtype=torch.int32) for _ in range(2))
        line_rotation = self._length % plan.min_intron_interior * len(grammar.donors) * grammar.automaton_size
        find_boundary_states(
            queue,
            final_state is None,
            row_count,
            score_vectors=self.score_vectors,
            state_count=plan.state_count,
            origin_scale=plan.origin_scale,
            chunk_count=chunk_count,
            final_state=final_state,
            line_start=get_delay_line_start(grammar),
            line_rotation=line_rotation,
            boundary_states=boundary_states,
        )
        trace_chunks(
            queue,
            (tables.backpointer_type, plan.path_type),
            -(-row_count * chunk_count // THREADS),
            codes=self.codes,
            backpointers=self._backpointers,
            final_states=self._path,
            boundary_states=boundary_states,
            sources=tables.sources,
            coding=tables.coding,
            automaton_size=grammar.automaton_size,
            source_bits=tables.source_bits,
            donor_class_count=len(grammar.donors),
            min_intron_interior=plan.min_intron_interior,
            min_cds=min_cds,
            row_count=row_count,
            length=self._length,
            chunk_length=plan.chunk_length,
            chunk_count=chunk_count,
            separator_counts=separator_counts,
            path=self._path,
            coding_lengths=coding_lengths,
            error_flags=error_flags,
            tile_count=len(error_flags) - 1,
        )
        write_labels(
            queue,
            (scores.dtype, reverse is None, tables.bias is None, plan.path_type, labels.dtype),
            row_count * chunk_count,
            scores=scores,
            row_stride=scores.stride(0),
            step=scores.stride(1),
            class_stride=scores.stride(2),
            class_count=grammar.classes,
            reverse=reverse,
            ids=tables.ids,
            ids_per_node=grammar.ids.shape[2],
            bias=tables.bias,
            min_cds=min_cds,
            background=grammar.background,
            length=self._length,
            chunk_length=plan.chunk_length,
            chunk_count=chunk_count,
            separator_counts=separator_counts,
            path=self._path,
            coding_lengths=coding_lengths,
            error_flags=error_flags,
            labels=labels,
        )
        return boundary_states


def viterbi(inputs: ViterbiInputs, labels: Tensor) -> None:
    """Write the best legal labelling of `inputs` to `labels` ``[B, L]``."""
    scores, dna, mask, reverse, grammar = inputs
    row_count, length, class_count = scores.shape
    tile_count = -(-row_count * length // THREADS)
    with torch.cuda.device_of(labels):  # Triton launches on the current device
        rows = ChunkedRows(grammar, row_count, length, labels.device)
        tables = rows.tables
        error_flags = torch.empty(1 + tile_count, dtype=torch.int32, device=labels.device)
        dtypes = scores.dtype, dna is not None and dna.dtype, tables.emission_type
        read_scores(
            rows.queue,
            (dtypes, mask is None, reverse is None, tables.bias is None),
            tile_count,
            scores=scores,
            row_stride=scores.stride(0),
            step=scores.stride(1),
            class_stride=scores.stride(2),
            class_count=class_count,
            dna=dna,
            dna_row_stride=0 if dna is None else dna.stride(0),
            dna_step=0 if dna is None else dna.stride(1),
            mask=mask,
            mask_row_stride=0 if mask is None else mask.stride(0),
            mask_step=0 if mask is None else mask.stride(1),
            reverse=reverse,
            row_count=row_count,
            length=length,
            members=tables.members,
            member_count=len(tables.members),
            bias=tables.bias,
            emission_count=tables.emission_count,
            emission_scores=rows.emission_scores,
            codes=rows.codes,
            error_flags=error_flags,
        )
        rows.run_forward()
        rows.run_traceback(scores, reverse, error_flags, grammar.min_cds, None, labels)


def get_step_arguments(
    grammar: Grammar, tables: DeviceGrammar, emission_scores: Tensor, codes: Tensor, min_intron_interior: int
) -> dict[str, Any]:
    """Return the last arguments of each kernel that runs the recurrence. The last four are constants."""
    return {
        "emission_scores": emission_scores,
        "emission_count": tables.emission_count,
        "codes": codes,
        "state_table": tables.state_table,
        "motif_table": tables.motifs,
        "automaton_size": grammar.automaton_size,
        "min_intron_interior": min_intron_interior,
        "WIDTH": tables.width,
        "SOURCE_COUNT": len(grammar.sources),
        "DONOR_CLASSES": len(grammar.donors),
        "SOURCE_BITS": tables.source_bits,
    }
