"""A grammar as tensors on the device, and the bit layouts that the decoder's kernels share."""

import weakref
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from .segments import CLASS_PART_COUNT, SHARED_PART_COUNT
from .types import UNKNOWN_BASE, BaseKind, Grammar

#: A position's *code* is ``base + 8 * next_base``, plus these flags at the ends of its sequence; or `MASKED_CODE`.
START_FLAG = tl.constexpr(64)
END_FLAG = tl.constexpr(128)
MASKED_CODE = tl.constexpr(63)
#: A *packed state* holds, from the highest bits down, one of these vectors, a donor class, an automaton state and an
#: age, so the lower of two wins a tie at a sequence's end. In `INTRON_ANY_LENGTH`, the age is 0 once the intron has its
#: minimum length, and otherwise 1 at its second base, 2 at its third, and so on.
EXON, EXON_BEFORE_DONOR, DONOR_FIRST, INTRON_ANY_LENGTH, ACCEPTOR_FIRST, ACCEPTOR_LAST = map(tl.constexpr, range(6))
VECTOR_SHIFT = tl.constexpr(28)
CLASS_SHIFT = tl.constexpr(24)
AUTOMATON_SHIFT = tl.constexpr(18)
#: A *node* is ``kind * automaton_size + automaton_state``. It has this many bits, and 0 is the background.
NODE_BITS = tl.constexpr(10)
#: The parts of a score vector before those of the first donor class, and the parts of each donor class.
SHARED_PARTS = tl.constexpr(SHARED_PART_COUNT)
CLASS_PARTS = tl.constexpr(CLASS_PART_COUNT)
_MAX_BASIS_COUNT = 64  # a grammar that needs more is still exact, but may run long introns sequentially


class DeviceGrammar(NamedTuple):
    """A grammar as tensors. Nodes with the same ids share one *emission*: the best score among those ids."""

    members: Tensor  # the ids of one emission after another, each doubled, and plus 1 if it is the last
    ids: Tensor  # by node
    bias: Tensor | None  # by id; the kernels that read it are compiled without it where all are 0
    sources: Tensor
    #: A column for each automaton state. Its rows are each kind's emission index, or -1 where it is not possible; the K
    #: sources; for each source, a bit for each allowed base; each source's penalty; and the intron penalty.
    state_table: Tensor
    motifs: Tensor  # [donor classes, 2]: for donors and acceptors, a bit for each code
    coding: Tensor
    basis_states: Tensor  # the state at which each basis vector starts
    emission_count: int
    emission_type: torch.dtype
    width: int  # threads per block: enough for the automaton states, the emissions and the basis vectors
    #: A backpointer word holds, from the lowest bit up: whether ``exon`` and ``exon_before_donor`` are spliced; the k
    #: of ``plain`` and of ``spliced``; for each donor class, whether ``intron_min_length`` came from the delay line;
    #: and the donor class of ``acceptor_last``.
    backpointer_type: torch.dtype
    source_bits: int


_device_grammars: weakref.WeakKeyDictionary[Grammar, dict[torch.device, DeviceGrammar]] = weakref.WeakKeyDictionary()


def get_device_grammar(device: torch.device, grammar: Grammar) -> DeviceGrammar:
    """Return the cached tables of `grammar` on `device`."""
    copies = _device_grammars.setdefault(grammar, {})
    if device not in copies:
        copies[device] = _build_device_grammar(device, grammar)
    return copies[device]


def _build_device_grammar(device: torch.device, grammar: Grammar) -> DeviceGrammar:
    """Build the tables of `grammar`, and copy them to `device`."""

    def to_device(values: object, dtype: type = np.int32) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=dtype, order="C")).to(device)

    emission_indices: dict[tuple[int, ...], int] = {}
    emission_by_node = np.full((len(BaseKind), grammar.automaton_size), -1)
    for kind, automaton_state in np.argwhere(grammar.possible):
        emission_by_node[kind, automaton_state] = emission_indices.setdefault(
            tuple(np.unique(grammar.ids[kind, automaton_state])), len(emission_indices)
        )
    members = [2 * label + (label == id_set[-1]) for id_set in emission_indices for label in id_set]
    allowed = sum(is_allowed.astype(np.int32) << base for base, is_allowed in enumerate(grammar.allowed))
    motifs = [
        [sum(1 << int(base + 8 * next_base) for base, next_base in np.argwhere(pairs)) for pairs in site_tables]
        for site_tables in zip(grammar.donors, grammar.acceptors, strict=True)
    ]
    penalties = grammar.gene_penalty * ((grammar.sources == 0) & (np.arange(grammar.automaton_size) > 0))
    state_table = np.vstack(
        [emission_by_node, grammar.sources, allowed, penalties, [grammar.intron_penalty] * grammar.automaton_size]
    )
    basis_states = _select_basis_states(grammar)
    source_bits = (len(grammar.sources) - 1).bit_length()
    backpointer_bits = 2 + 2 * source_bits + len(motifs) + (len(motifs) - 1).bit_length()
    return DeviceGrammar(
        to_device(members), to_device(grammar.ids), to_device(grammar.bias) if grammar.bias.any() else None,
        to_device(grammar.sources), to_device(state_table), to_device(motifs, np.int64), to_device(grammar.coding),
        to_device(basis_states),
        len(emission_indices), torch.int16 if grammar.lowest_score >= -(2**15) else torch.int32,
        1 << (max(grammar.automaton_size, len(emission_indices), len(basis_states), 32) - 1).bit_length(),
        torch.uint8 if backpointer_bits <= 8 else torch.int16 if backpointer_bits < 16 else torch.int64, source_bits,
    )  # fmt: skip


def _select_basis_states(grammar: Grammar) -> np.ndarray:
    """Return the states of `grammar` at which basis vectors start.

    In ``exon``, they are the automaton states that are reachable on an unknown base. In each donor class's
    ``donor_first``, they are those that allow an intron.
    """
    persistent_states = np.flatnonzero(grammar.allowed[UNKNOWN_BASE].any(0))
    intron_states = np.flatnonzero(grammar.possible[BaseKind.BEFORE])
    donor_parts = SHARED_PARTS.value + CLASS_PARTS.value * np.arange(len(grammar.donors))
    return np.concatenate(
        [persistent_states, *(part * grammar.automaton_size + intron_states for part in donor_parts)]
    )[:_MAX_BASIS_COUNT]
