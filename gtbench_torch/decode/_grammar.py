"""Build the automaton that the back ends run, from a label configuration and the decoder's rules."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._errors import LABEL_CONFIG, make_value_error
from .._labels import LabelConfig, Role, find_matching_ids, get_role_ids
from .._ops.viterbi.types import ANY_BASE, SCALE, BaseKind, Grammar
from ._rules import Rules

_BASES = "ACGTN"
MAX_AUTOMATON_SIZE = 64


class _AutomatonState(NamedTuple):
    """A state of the transcript automaton. It describes the last base of the spliced transcript."""

    role: Role
    codon: str = ""  # "start", "stop" or "sense"
    read_count: int = 0  # the bases read of that codon, this one included
    suffixes: frozenset[str] = frozenset()  # the suffixes that would complete a start or stop codon

    @property
    def intron_phase(self) -> int | None:
        """The phase of an intron after this base, or None outside the CDS."""
        return None if not self.codon or (self.codon, self.read_count) == ("stop", 3) else self.read_count % 3


_BACKGROUND = _AutomatonState(Role.NONCODING)


class _Automaton:
    """The transitions of a spliced transcript. Equivalent states are merged, which leaves 14, or 16 with UTRs."""

    def __init__(self, config: LabelConfig, rules: Rules) -> None:
        self._rules = rules
        self._has_cds = config.cds_label is not None
        self._leader, self._trailer = (
            [_AutomatonState(role)] if get_role_ids(config, role) or config.utr_label is not None else []
            for role in (Role.FIVE_PRIME_UTR, Role.THREE_PRIME_UTR)
        )

    def get_successors(self, state: _AutomatonState, base: str) -> list[_AutomatonState]:
        """Return the states that can follow `state` on `base`."""

        def enter_codon(codon: str, read_count: int, suffixes: Iterable[str]) -> list[_AutomatonState]:
            """Return the state at base `read_count` of `codon`, or no state if `base` is illegal there."""
            remaining_suffixes = frozenset(suffix[1:] for suffix in suffixes if suffix[0] == base)
            is_legal = not (remaining_suffixes and read_count == 3) if codon == "sense" else bool(remaining_suffixes)
            return [_AutomatonState(Role.CDS, codon, read_count, remaining_suffixes - {""})] if is_legal else []

        if not self._has_cds:
            return [_BACKGROUND, _AutomatonState(Role.EXON)]
        if state.role in (Role.NONCODING, Role.FIVE_PRIME_UTR):
            return [
                *([state] if state == _BACKGROUND else []),
                *self._leader,
                *enter_codon("start", 1, self._rules.start_codons),
            ]
        if state.codon and state.read_count < 3:
            return enter_codon(state.codon, state.read_count + 1, state.suffixes)
        if state.codon in ("start", "sense"):
            return enter_codon("sense", 1, self._rules.stop_codons) + enter_codon("stop", 1, self._rules.stop_codons)
        return [_BACKGROUND, *self._trailer]

    def allows_intron(self, state: _AutomatonState) -> bool:
        """Return whether an intron may follow `state`. An exon must too; see also `split_start_codon`."""
        if state.codon == "start":
            return state.read_count == 3 or self._rules.split_start_codon
        return bool(self._trailer) if (state.codon, state.read_count) == ("stop", 3) else state != _BACKGROUND


def build_grammar(config: LabelConfig, rules: Rules, class_count: int, background_ids: tuple[int, ...]) -> Grammar:
    """Return the grammar of the single strand `config`, for scores of `class_count` channels.

    `background_ids` holds that strand's background ids, and then the ids of the other strand.
    """
    automaton = _Automaton(config, rules)
    states = [_BACKGROUND]
    transition_bases: dict[tuple[_AutomatonState, _AutomatonState], set[int]] = {}
    for state in states:  # breadth-first: the list grows
        for index, base in enumerate(_BASES):
            for successor in automaton.get_successors(state, base):
                states += [successor] if successor not in states else []
                transition_bases.setdefault((state, successor), {ANY_BASE}).add(index)
    if len(states) > MAX_AUTOMATON_SIZE:
        raise make_value_error(
            "these {start_codons} and {stop_codons} need {} states, but the limit is {}",
            len(states),
            MAX_AUTOMATON_SIZE,
        )
    predecessors = [[source for source in states if (source, state) in transition_bases] for state in states]
    sources = np.zeros((max(map(len, predecessors)), len(states)), dtype=np.int64)
    allowed = np.zeros((ANY_BASE + 1, *sources.shape), dtype=bool)
    for index, (state, source_states) in enumerate(zip(states, predecessors, strict=True)):
        for k, source in enumerate(source_states):
            sources[k, index] = states.index(source)
            allowed[list(transition_bases[source, state]), k, index] = True

    allows_intron = {state: config.intron_label is not None and automaton.allows_intron(state) for state in states}
    can_follow_intron = [
        state != _BACKGROUND and any(map(allows_intron.get, source_states))
        for state, source_states in zip(states, predecessors, strict=True)
    ]
    possible = np.array([list(allows_intron.values())] * len(BaseKind))
    possible[BaseKind.PLAIN] = True
    possible[BaseKind.AFTER] = can_follow_intron
    possible[BaseKind.BETWEEN] &= can_follow_intron
    id_lists = [
        _find_ids(config, kind, state, class_count, background_ids) if possible[kind, index] else [0]
        for kind in BaseKind
        for index, state in enumerate(states)
    ]
    max_id_count = max(map(len, id_lists))
    ids = np.array([id_list + id_list[-1:] * (max_id_count - len(id_list)) for id_list in id_lists]).reshape(
        *possible.shape, max_id_count
    )
    return Grammar(
        class_count, sources, allowed, ids, possible, np.array([state.role is Role.CDS for state in states]),
        *_build_motif_tables(rules.splice_motifs), rules.min_intron - 4,
        rules.min_cds if config.cds_label is not None else 0,
        round(SCALE * rules.gene_penalty), round(SCALE * rules.intron_penalty),
        _compute_bias_by_id(config, rules, class_count, background_ids), background_ids[0],
    )  # fmt: skip


def _compute_bias_by_id(
    config: LabelConfig, rules: Rules, class_count: int, background_ids: tuple[int, ...]
) -> np.ndarray:
    """Return the quantized ``rules.bias`` of each id as int32 ``[class_count]``, shifted to a maximum of 0."""
    bias = np.zeros(class_count, dtype=np.int32)
    for name, logits in rules.bias:
        ids = background_ids if Role[name] is Role.NONCODING else get_role_ids(config, Role[name])
        bias[[label for label in ids if label < class_count]] = round(SCALE * logits)
    return bias - bias.max()  # this shifts the path scores of all labellings equally


def _find_ids(
    config: LabelConfig, kind: BaseKind, state: _AutomatonState, class_count: int, background_ids: tuple[int, ...]
) -> list[int]:
    """Return the sorted ids that can label a base of `kind` in `state`. Raise `ValueError` if there are none."""
    if state == _BACKGROUND:
        ids = sorted(label for label in background_ids if label < class_count)
        description = "a background base"
    elif kind >= BaseKind.DONOR:
        site = [Role.SPLICE_DONOR if kind < BaseKind.INSIDE else Role.SPLICE_ACCEPTOR]
        roles = [Role.INTRON]
        if config.splice_donor_label is not None and kind is not BaseKind.INSIDE:
            roles = site if kind in (BaseKind.DONOR, BaseKind.ACCEPTOR) else site + roles
        ids = sorted(
            label for role in roles for label in find_matching_ids(config, role, state.intron_phase, (), class_count)
        )
        description = _describe_base(roles[0], state.intron_phase, [])
    else:
        marks = [state.codon] if state.codon in ("start", "stop") else []
        marks += ["after_intron"] if kind in (BaseKind.AFTER, BaseKind.BETWEEN) else []
        marks += ["before_intron"] if kind in (BaseKind.BEFORE, BaseKind.BETWEEN) else []
        phase = state.read_count - 1 if state.codon else None
        ids = find_matching_ids(config, state.role, phase, marks, class_count)
        description = _describe_base(state.role, phase, marks)
    if not ids:
        raise make_value_error(
            "no id fits {} among the {} channels of the scores; check the class axis, and the ids, "
            "phases and marks of {}",
            description,
            class_count,
            LABEL_CONFIG,
        )
    return ids


def _describe_base(role: Role, phase: int | None, marks: list[str]) -> str:
    """Return a description of a base with `role`, `phase` and `marks`, for an error message."""
    marked = f", marked {' and '.join(marks)}" if marks else ""
    return f"a base of the role {role.name}{'' if phase is None else f' in phase {phase}'}{marked}"


def _build_motif_tables(motifs: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the donor table and the acceptor table of `motifs`, each bool ``[donor classes, 6, 6]``.

    Donors with the same acceptors form one *donor class*, since an intron's state need not distinguish them.
    """
    acceptors_by_donor: dict[str, set[str]] = {}
    for motif in sorted(motifs):
        acceptors_by_donor.setdefault(motif[:2], set()).add(motif[3:])
    donor_classes: dict[frozenset[str], list[str]] = {}
    for donor, acceptors in acceptors_by_donor.items():
        donor_classes.setdefault(frozenset(acceptors), []).append(donor)

    def build_table(pairs: Iterable[str]) -> np.ndarray:
        is_match = np.zeros((ANY_BASE + 1, ANY_BASE + 1), dtype=bool)
        for pair in pairs:
            for index in itertools.product(*((_BASES.index(base), ANY_BASE) for base in pair)):
                is_match[index] = True
        return is_match

    return np.stack(list(map(build_table, donor_classes.values()))), np.stack(list(map(build_table, donor_classes)))
