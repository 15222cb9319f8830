"""Decode with tensor operations: divide the sequences into chunks, and step through all chunks together.

The score vector between two chunks is speculative at first. A run from it gives, for each state at the chunk's end, the
origin of its best path at the chunk's start, and the path's score gain. Composing these along a sequence gives better
score vectors, also across long introns and runs of N, where paths do not converge. Chunks whose initial vector changed
are run again, until none changes. Each chunk then starts from the final vector of its predecessor, so the result is
exact. A last run stores the backpointers for the traceback.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._limits import LIMITS
from ..devices import get_run_device
from .torch_scores import find_invalid_scores
from .torch_steps import STARTS_SEQUENCE, Chunks, Stepper
from .types import BaseKind, ViterbiInputs

_IN_GENE = 1
_CODING = 2


def viterbi(inputs: ViterbiInputs, labels: Tensor) -> None:
    """Write the best legal labelling of `inputs` to `labels` ``[B, L]``."""
    if (device := get_run_device(labels.device)) != labels.device:
        result = torch.empty_like(labels, device=device)
        scores, *tracks = (None if tensor is None else tensor.to(device) for tensor in inputs[:4])
        viterbi(ViterbiInputs(scores, *tracks, inputs.grammar), result)  # type: ignore[arg-type, call-arg]
        labels.copy_(result)
        return
    inputs = inputs._replace(scores=inputs.scores.detach())
    is_scored = torch.ones_like(labels, dtype=torch.bool) if inputs.mask is None else inputs.mask != 0
    error_code = find_invalid_scores(inputs.scores, is_scored)
    labels.fill_(inputs.grammar.background if error_code is None else error_code)
    if error_code is not None or not is_scored.any():
        return
    sequences = _find_sequences(is_scored, inputs.reverse)
    gene_parts = torch.zeros_like(labels, dtype=torch.uint8)
    paths = ChunkedPaths(Stepper(inputs, int(sequences.remaining_length[0])), sequences)
    paths.run_traceback(torch.full_like(sequences.row, -1), labels, gene_parts)
    if inputs.grammar.min_cds:
        labels.masked_fill_(_find_short_genes(gene_parts, is_scored, inputs.grammar.min_cds), inputs.grammar.background)


def _find_true_runs(flags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row, start and stop of each run of True in `flags` ``[B, L]``."""
    padded = pad(flags, (1, 1))
    rows, edges = (padded[:, 1:] != padded[:, :-1]).nonzero(as_tuple=True)
    return rows[::2], edges[::2], edges[1::2]


def _find_sequences(is_scored: Tensor, reverse: Tensor | None) -> Chunks:
    """Return each run of `is_scored` ``[B, L]`` as one chunk, longest first. `reverse` gives each row's direction."""
    row, start, stop = _find_true_runs(is_scored)
    is_reversed = torch.zeros_like(row) if reverse is None else (reverse[row] != 0).long()
    column = torch.where(is_reversed != 0, stop - 1, start)
    sequences = Chunks(row, column, 1 - 2 * is_reversed, stop - start, torch.full_like(row, STARTS_SEQUENCE))
    return sequences.take(sequences.remaining_length.argsort(descending=True))


class ChunkedPaths:
    """The exact score vector at each chunk boundary of `sequences`, which are sorted longest first."""

    def __init__(self, stepper: Stepper, sequences: Chunks) -> None:
        max_length = int(sequences.remaining_length[0])
        chunk_length = max(LIMITS.min_torch_chunk_length, math.isqrt(max_length) // 2, 4 * stepper.min_intron_interior)
        chunk_length = chunk_length if max_length > 2 * chunk_length and stepper.can_follow_origins else max_length
        # Inner chunks are all but a sequence's last. They are ordered by rank, their index within the sequence.
        inner_count = (sequences.remaining_length - 1) // chunk_length
        rank_sizes = len(inner_count) - inner_count.bincount().cumsum(0)[:-1]
        rank_offsets = rank_sizes.cumsum(0) - rank_sizes
        ranks = [
            slice(first, first + rank_size)
            for first, rank_size in zip(rank_offsets.tolist(), rank_sizes.tolist(), strict=True)
        ]

        def get_chunks(sequence: Tensor, rank: Tensor) -> Chunks:
            row, column, direction, remaining_length, initial_previous = sequences.take(sequence)
            previous = torch.where(rank > 0, pad(rank_offsets, (1, 0))[rank] + sequence, initial_previous)
            return Chunks(
                row,
                column + direction * rank * chunk_length,
                direction,
                remaining_length - rank * chunk_length,
                previous,
            )

        rank = torch.repeat_interleave(rank_sizes)
        self.stepper = stepper
        self._chunk_length = chunk_length
        self._ranks = ranks
        self._inner = get_chunks(torch.arange(len(rank), device=rank.device) - rank_offsets[rank], rank)
        self._last = get_chunks(torch.arange(len(inner_count), device=rank.device), inner_count)
        self._final_scores, self._origins = _iterate_to_fixed_point(stepper, self._inner, ranks, chunk_length)

    def compute_final_scores(self, sequence_index: int) -> Tensor:
        """Return the path scores after the last position of one sequence."""
        chunk = self._last.take(slice(sequence_index, sequence_index + 1))
        return self.stepper.advance(
            chunk, int(chunk.remaining_length[0]), self.stepper.get_initial_scores(chunk, self._final_scores)
        )[0]

    def run_traceback(self, final_states: Tensor, labels: Tensor, gene_parts: Tensor | None) -> Tensor:
        """Write the best path of each sequence to `labels`, and return its initial state.

        Args:
            final_states: each sequence's final state, or -1 for the one with the best path score.
            labels: ``[B, L]``, the output.
            gene_parts: uint8 ``[B, L]`` that receives `_CODING`, `_IN_GENE` or 0, or None.
        """
        stepper = self.stepper
        inner = self._inner
        last = self._last

        def label_chunks(chunks: Chunks, step_count: int, chunk_final_states: Tensor) -> Tensor:
            nodes, initial_states = stepper.run_traceback(
                chunks, step_count, stepper.get_initial_scores(chunks, self._final_scores), chunk_final_states
            )
            _write_labels(stepper, chunks, nodes, labels, gene_parts)
            return initial_states

        path_states = torch.empty_like(last.row)  # each sequence's state, from its end to its start
        for group in _iterate_batches(last.remaining_length):
            path_states[group] = label_chunks(
                last.take(group), int(last.remaining_length[group[0]]), final_states[group]
            )
        boundary_states = torch.empty_like(inner.row)
        for rank in reversed(self._ranks):
            rank_size = rank.stop - rank.start
            boundary_states[rank] = path_states[:rank_size]
            path_states[:rank_size] = self._origins[rank].gather(1, boundary_states[rank, None])[:, 0]
        for group in _iterate_batches(torch.full_like(boundary_states, self._chunk_length)):
            label_chunks(inner.take(group), self._chunk_length, boundary_states[group])
        return path_states


def _iterate_batches(lengths: Tensor) -> Iterator[Tensor]:
    """Yield the indices of each batch of chunks that is stepped together, in descending order of `lengths`."""
    lengths, order = lengths.sort(descending=True, stable=True)
    start = 0
    while start < len(order):
        count = max(LIMITS.torch_batch_length // max(int(lengths[start]), 32), 1)
        yield order[start : start + count]
        start += count


def _iterate_to_fixed_point(
    stepper: Stepper, inner: Chunks, ranks: list[slice], chunk_length: int
) -> tuple[Tensor, Tensor]:
    """Return the exact score vector after each chunk of `inner`, and each state's origin in the vector before it.

    Both are ``[chunks, states]``. `ranks` has the slice of `inner` for each chunk index within a sequence.
    """
    final_scores = stepper.speculative_scores.repeat(len(inner.row), 1)
    origins = torch.empty_like(final_scores)
    gains = torch.empty_like(final_scores)
    stale = torch.arange(len(final_scores), device=final_scores.device)
    while len(stale):
        for group in _iterate_batches(torch.full_like(stale, chunk_length)):
            chunks = inner.take(indices := stale[group])
            origins[indices], gains[indices] = stepper.compute_transfer(
                chunks, chunk_length, stepper.get_initial_scores(chunks, final_scores)
            )
        path_scores = stepper.get_initial_scores(inner.take(ranks[0]), final_scores)
        updated_scores = torch.empty_like(final_scores)
        for rank in ranks:
            path_scores = path_scores[: rank.stop - rank.start].gather(1, origins[rank]).add_(gains[rank])
            updated_scores[rank] = path_scores.clamp_(min=stepper.unknown_score)
        has_changed = (stepper.normalize_scores(updated_scores) != final_scores).any(1)
        stale = (has_changed[inner.previous.clamp(min=0)] & (inner.previous >= 0)).nonzero()[:, 0]
        final_scores = updated_scores
    return final_scores, origins


def _write_labels(stepper: Stepper, chunks: Chunks, nodes: Tensor, labels: Tensor, gene_parts: Tensor | None) -> None:
    """Write the best id of each position of `chunks` to `labels`, and its part of a gene to `gene_parts`.

    `nodes` ``[steps, chunks]`` holds ``kind * automaton_size + automaton_state``.
    """
    grammar = stepper.inputs.grammar
    device = nodes.device
    step, chunk = (torch.arange(len(nodes), device=device)[:, None] < chunks.remaining_length).nonzero(as_tuple=True)
    row = chunks.row[chunk]
    column = chunks.column[chunk] + step * chunks.direction[chunk]
    nodes = nodes[step, chunk]
    ids = torch.tensor(grammar.ids, device=device).flatten(0, 1)[nodes]
    if ids.shape[1] > 1:
        ids = ids.gather(1, stepper.get_quantized_scores(row, column).gather(1, ids).argmax(1, keepdim=True))
    labels[row, column] = ids[:, 0].to(labels.dtype)
    if gene_parts is None:
        return
    part_by_node = torch.full((len(BaseKind), grammar.automaton_size), _IN_GENE, dtype=torch.uint8, device="cpu")
    part_by_node[: BaseKind.DONOR, torch.tensor(grammar.coding, device="cpu")] = _CODING
    part_by_node[:, 0] = 0
    gene_parts[row, column] = part_by_node.to(device).flatten()[nodes]


def _find_short_genes(gene_parts: Tensor, is_scored: Tensor, min_cds: int) -> Tensor:
    """Return a mask ``[B, L]`` of the genes with under `min_cds` coding bases that touch no end of their sequence."""
    row, start, stop = _find_true_runs(gene_parts != 0)
    coding_counts = pad(gene_parts == _CODING, (1, 0)).cumsum(1, dtype=torch.int32)
    padded_mask = pad(is_scored, (1, 1))
    is_short = (
        (coding_counts[row, stop] - coding_counts[row, start] < min_cds)
        & padded_mask[row, start]
        & padded_mask[row, stop + 1]
    )
    edges = torch.zeros_like(gene_parts, dtype=torch.int8)
    edges[row[is_short], start[is_short]] = 1
    edges[row[is_short], stop[is_short]] = -1
    return edges.cumsum(1, dtype=torch.int8) != 0
