"""The first-use checks of ``decode_segment`` and ``propagate``."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from .probes import MAX_PROBE_INTRON_INTERIOR
from .segments import SEQUENCE_START, Segment, SegmentInputs, SegmentResult, make_unit_vector
from .types import SCALE, Grammar

_LENGTH = 301
_LOOKAHEAD_LENGTH = 30


def get_configuration(inputs: SegmentInputs | Segment, output: Tensor) -> Hashable:
    """Return what selects the kernels. Penalties and biases are run-time values, but their size selects the types."""
    grammar = inputs.segment.grammar if isinstance(inputs, SegmentInputs) else inputs.grammar
    tables = grammar.sources, grammar.allowed, grammar.ids, grammar.donors
    sizes = grammar.classes, grammar.largest_step.bit_length(), grammar.min_intron_interior.bit_length()
    return output.get_device(), *sizes, bool(grammar.bias.any()), *(table.tobytes() for table in tables)


def run_decoding_probes(
    decode_segment: Callable[[SegmentInputs, Tensor], SegmentResult],
    device: torch.device,
    inputs: SegmentInputs,
    _labels: Tensor,
) -> list[np.ndarray]:
    """Return what `decode_segment` gives for the end of one sequence and the start of another."""
    segment = _make_segment(inputs.segment.grammar, device)
    segment.bases[_LENGTH // 3] += SEQUENCE_START
    segment.bases[-1] = SEQUENCE_START
    labels = torch.empty(_LENGTH - _LOOKAHEAD_LENGTH, dtype=torch.uint8, device=device)
    roles = inputs.roles.to(device)
    result = decode_segment(SegmentInputs(segment, make_unit_vector(segment.grammar, 0, device), 0, roles), labels)
    return [tensor.cpu().numpy() for tensor in (labels, *result)]


def run_propagation_probes(
    propagate: Callable[[Segment, Tensor], None], device: torch.device, segment: Segment, _vectors: Tensor
) -> list[np.ndarray]:
    """Return three unit vectors after `propagate` has advanced them on `device` with the grammar of `segment`."""
    segment = _make_segment(segment.grammar, device).slice(0, _LENGTH // 4)
    vectors = torch.stack([make_unit_vector(segment.grammar, state, device) for state in range(3)])
    propagate(segment, vectors)
    return [vectors.cpu().numpy()]


def _make_segment(grammar: Grammar, device: torch.device) -> Segment:
    """Return a fixed pseudo-random segment for `grammar` on `device`."""
    generator = np.random.default_rng(0)
    levels = generator.integers(0, 7, (_LENGTH // 6 + 1, grammar.classes)).repeat(6, 0)[:_LENGTH]
    levels += generator.integers(0, 3, levels.shape)
    gaps = SCALE * (levels - levels.min(1, keepdims=True))
    bases = generator.choice(5, _LENGTH + 1, p=[0.3, 0.08, 0.3, 0.3, 0.02])
    return Segment(
        torch.from_numpy(gaps).to(device, torch.int16),
        torch.from_numpy(bases).to(device, torch.uint8),
        dataclasses.replace(grammar, min_intron_interior=min(grammar.min_intron_interior, MAX_PROBE_INTRON_INTERIOR)),
    )
