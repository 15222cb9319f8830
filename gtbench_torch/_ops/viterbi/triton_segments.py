"""Decode segments with the Triton kernels that decode rows. Only `find_runs` synchronizes."""

import torch
from torch import Tensor

from ..triton_launch import THREADS, get_current_queue
from .segments import NEGATIVE_INFINITY, Segment, get_delay_line_start
from .torch_segments import find_runs as find_runs
from .triton import ChunkedRows, get_step_arguments
from .triton_forward import propagate_vectors
from .triton_scores import read_gaps
from .triton_tables import DeviceGrammar, get_device_grammar
from .types import Grammar


def run_forward(segment: Segment, initial_scores: Tensor) -> tuple[Tensor, tuple[Segment, ChunkedRows]]:
    """Return the score vector after `segment`, starting from `initial_scores`, and the backpointers."""
    length = len(segment.gaps)
    with torch.cuda.device_of(initial_scores):  # Triton launches on the current device
        row = ChunkedRows(segment.grammar, 1, length, initial_scores.device, segment.history_length)
        row.score_vectors[0, 0].copy_(initial_scores)
        _read_segment(segment, row.tables, row.emission_scores, row.codes)
        row.run_forward()
    return _export_scores(row.score_vectors[0, -1], segment.grammar, length, row.plan.origin_scale), (segment, row)


def run_traceback(backpointers: tuple[Segment, ChunkedRows], final_state: Tensor, labels: Tensor) -> Tensor:
    """Write the best path that ends in `final_state` to `labels`, and return its initial state."""
    segment, row = backpointers
    error_flags = torch.empty(1, dtype=torch.int32, device=labels.device)
    with torch.cuda.device_of(labels):
        return row.run_traceback(segment.gaps[None], None, error_flags, 0, final_state, labels)[0, 0]


def propagate(segment: Segment, vectors: Tensor) -> None:
    """Advance each row of `vectors` over `segment`, in place."""
    grammar = segment.grammar
    length = len(segment.gaps)
    device = vectors.device
    tables = get_device_grammar(device, grammar)
    emission_scores = torch.empty(length, tables.emission_count, dtype=tables.emission_type, device=device)
    codes = torch.empty(length, dtype=torch.uint8, device=device)
    step_arguments = get_step_arguments(grammar, tables, emission_scores, codes, grammar.min_intron_interior)
    advanced = vectors.clone()
    with torch.cuda.device_of(vectors):
        _read_segment(segment, tables, emission_scores, codes)
        propagate_vectors(
            get_current_queue(),
            (tuple(step_arguments.values())[-4:], emission_scores.dtype),
            -(-len(vectors) // (tables.width // grammar.automaton_size)),
            vectors=advanced,
            vector_count=len(vectors),
            state_count=vectors.shape[1],
            length=length,
            **step_arguments,
        )
    vectors.copy_(_export_scores(advanced, grammar, length, 1))


def _read_segment(segment: Segment, tables: DeviceGrammar, emission_scores: Tensor, codes: Tensor) -> None:
    """Write the `emission_scores` and the position `codes` of `segment`."""
    length, class_count = segment.gaps.shape
    read_gaps(
        get_current_queue(),
        (tables.bias is None, emission_scores.dtype),
        -(-length // THREADS),
        gaps=segment.gaps,
        class_count=class_count,
        bases=segment.bases,
        length=length,
        members=tables.members,
        member_count=len(tables.members),
        bias=tables.bias,
        emission_count=tables.emission_count,
        emission_scores=emission_scores,
        codes=codes,
    )


def _export_scores(score_vectors: Tensor, grammar: Grammar, step_count: int, scale: int) -> Tensor:
    """Return `score_vectors` without their origin bits, and with the delay line's rotation by `step_count` undone."""
    line_start = get_delay_line_start(grammar)
    oldest = line_start + step_count % grammar.min_intron_interior * len(grammar.donors) * grammar.automaton_size
    score_vectors = torch.cat(
        [score_vectors[..., :line_start], score_vectors[..., oldest:], score_vectors[..., line_start:oldest]], -1
    )
    return torch.where(
        score_vectors > NEGATIVE_INFINITY // 2, score_vectors >> scale.bit_length() - 1, NEGATIVE_INFINITY
    )
