"""Check that a model's ids follow the label configuration, and that its confident sites have their DNA signals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._engine.arrays import take_rows
from .._labels import PRESETS, LabelConfig, build_codes_by_id, get_strand_configs
from .._ops.viterbi.types import UNKNOWN_BASE
from ..decode import Decoder
from .boundaries import RADIUS, Boundaries, find_id_boundaries, find_kind_boundaries, unpack_samples
from .sampling import ID_COUNT, RoleKind, get_kinds
from .signals import COMMON_SPLICE_MOTIFS, COMMON_START_CODON, MIN_SITE_COUNT, SignalMatches, match_words

#: The share of all sites that must be consistent, and of the sites between any two kinds.
_MIN_SHARE = 0.5
_MIN_SHARE_OF_KIND = 0.2
#: The steps within this many positions of a boundary are checked.
_STEP_RADIUS = 4
_MAX_SHIFT = 6
_NEAR_SHIFTS = range(-2, 3)
_FAR_SHIFTS = (-10, -9, -8, 8, 9)
#: The share of a trained model's intron ends that may border on background.
_MAX_ILLEGAL_SHARE = 0.05
#: The letters of the values from 0 on, as other tools and tokenizers have them.
_OTHER_ALPHABETS = "CATG", "ATCG", "ATGC", "ACTG", "AGCT", "TGCA", "NACGT", "NNACGT"
_NO_PHASE = -1
_GENERAL_HINT = (
    "Check that it is the DNA that the model read, that no row is shifted, that the scores and the bases of the minus "
    "strand have the same direction, and that A, C, G, T are 0 to 3."
)


def check_site_samples(
    decoder: Decoder, samples: np.ndarray, sequence_names: Sequence[Any], is_minus: np.ndarray, dna_name: str = "dna"
) -> None:
    """Raise a ValueError if `samples` show that `decoder` got another model's ids, or another DNA than the model.

    Args:
        samples: from `sample_sites`.
        sequence_names, is_minus: the sequence of each sample's row, or None; and whether that row is a minus strand.
        dna_name: what messages call the DNA.
    """
    fields = unpack_samples(samples)
    _check_ids(decoder.label_config, find_id_boundaries(fields))
    fields = take_rows(fields, ~fields.is_target)
    _check_alphabet(fields.bases[fields.is_scored], dna_name)
    boundaries = find_kind_boundaries(fields)
    # Overlapping windows show a site several times.
    boundaries = take_rows(boundaries, np.unique(boundaries.bases, axis=0, return_index=True)[1])
    names = np.array([*sequence_names, None], dtype=object)[boundaries.sample]
    is_match, is_known = _match_signals(decoder, boundaries)
    for description, rows in _group_boundaries(names, is_minus[boundaries.sample] != boundaries.track):
        if is_known[rows].sum() < MIN_SITE_COUNT or is_match[rows].sum() >= _MIN_SHARE * is_known[rows].sum():
            continue
        group = take_rows(boundaries, rows)
        if (explanation := _find_shift_or_alphabet(decoder, group)) or _is_unrelated_to_dna(decoder, group):
            raise ValueError(
                f"the scores do not fit {dna_name}: {description}it has only {is_match[rows].sum():,} of the "
                f"{is_known[rows].sum():,} splice sites and start codons that the model predicts most clearly. "
                + (explanation or _GENERAL_HINT)
            )


def _is_unrelated_to_dna(decoder: Decoder, boundaries: Boundaries) -> bool:
    """Return whether a trained model's confident `boundaries` have no more signals near them than further off.

    An untrained model starts genes with an intron, and an imprecise one is nearly right.
    """
    boundaries = take_rows(boundaries, boundaries.has_confident_kind[:, RADIUS - 1 : RADIUS + 1].all(1))
    kinds = boundaries.kinds[:, RADIUS - 1 : RADIUS + 1]
    has_intron = (kinds == RoleKind.INTRON).any(1)
    has_background = (kinds == RoleKind.BACKGROUND).any(1)
    is_trained = (has_intron & has_background).sum() <= _MAX_ILLEGAL_SHARE * has_intron.sum()
    near_count, far_count = (
        sum(int(_match_signals(decoder, boundaries, shift).is_match.sum()) for shift in shifts)
        for shifts in (_NEAR_SHIFTS, _FAR_SHIFTS)
    )
    is_chance = near_count - far_count <= 3 * np.sqrt(near_count + far_count)
    return bool(_match_signals(decoder, boundaries).is_known.sum() >= MIN_SITE_COUNT and is_trained and is_chance)


def _group_boundaries(names: np.ndarray, is_minus: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the indices of each group to check, so that correct strands or sequences cannot mask a wrong one."""
    rows_by_group: dict[str, list[int]] = {"on the plus strand, ": [], "on the minus strand, ": [], "": []}
    for row, (name, strand) in enumerate(zip(names, np.where(is_minus, "minus", "plus"), strict=True)):
        for group in ("", f"on the {strand} strand, ", *[f"on the {strand} strand of {name!r}, "] * (name is not None)):
            rows_by_group.setdefault(group, []).append(row)
    return ((group, np.array(rows)) for group, rows in rows_by_group.items() if len(rows) >= MIN_SITE_COUNT)


# The DNA


def _check_alphabet(bases: np.ndarray, dna_name: str) -> None:
    """Raise if most `bases` are unknown, with several distinct values. N and padding have at most two."""
    counts = np.bincount(bases, minlength=ID_COUNT)[UNKNOWN_BASE:]
    values = np.flatnonzero(20 * counts > len(bases)) + UNKNOWN_BASE
    if len(values) >= 3 and 2 * counts.sum() > len(bases) >= 5 * MIN_SITE_COUNT:
        raise ValueError(
            f"{dna_name} holds mostly values other than 0 to 3, such as {values[:4].tolist()}, which are probably "
            "token ids; pass A, C, G, T as 0 to 3, or strings"
        )


def _match_signals(decoder: Decoder, boundaries: Boundaries, shift: int = 0) -> SignalMatches:
    """Match the donors, acceptors and start codons among `boundaries`, with the DNA read `shift` bases further on."""
    motifs = [*COMMON_SPLICE_MOTIFS, *decoder.settings["splice_motifs"]]
    left = boundaries.kinds[:, RADIUS - 1]
    right = boundaries.kinds[:, RADIUS]
    result = SignalMatches(*np.zeros((2, len(left)), dtype=bool))
    for is_site, offset, words in (
        ((right == RoleKind.INTRON) & (left != RoleKind.BACKGROUND), 0, [motif[:2] for motif in motifs]),
        ((left == RoleKind.INTRON) & (right != RoleKind.BACKGROUND), -2, [motif[-2:] for motif in motifs]),
        (
            (right == RoleKind.CDS) & (left != RoleKind.INTRON),
            0,
            [COMMON_START_CODON, *decoder.settings["start_codons"]],
        ),
    ):
        bases = boundaries.bases[is_site, RADIUS + shift + offset :][:, : len(words[0])]
        result.is_match[is_site], result.is_known[is_site] = match_words(bases, words)
    return result


def _find_shift_or_alphabet(decoder: Decoder, boundaries: Boundaries) -> str | None:
    """Describe the shift or the alphabet with which the DNA has most signals at `boundaries`, if it has enough."""
    matches = {}
    for shift in range(-_MAX_SHIFT, _MAX_SHIFT + 1):
        description = f"It has them {abs(shift)} base(s) further {3 if shift > 0 else 5}′, so the rows are shifted."
        matches[description] = _match_signals(decoder, boundaries, shift)
    for alphabet in _OTHER_ALPHABETS:
        bases = np.array(["ACGTN".index(letter) for letter in alphabet.ljust(ID_COUNT, "N")])[boundaries.bases]
        description = f"It has them if A, C, G, T are {[alphabet.index(letter) for letter in 'ACGT']}; pass 0 to 3."
        matches[description] = _match_signals(decoder, boundaries._replace(bases=bases))
    best_description = max(matches, key=lambda description: matches[description].is_match.sum())
    return (
        best_description
        if matches[best_description].is_match.sum() > _MIN_SHARE * max(len(boundaries.bases), MIN_SITE_COUNT)
        else None
    )


# The ids


def _check_ids(config: LabelConfig, boundaries: Boundaries) -> None:
    """Raise if the scores' ids at `boundaries` contradict `config`. If too few are confident, check the target's."""
    for is_target, source in ((False, "the scores' confident ids"), (True, "the target's ids")):
        selected = take_rows(boundaries, boundaries.is_target == is_target)
        site_count, illegal_count = _count_illegal_sites(config, selected)
        if illegal_count:
            raise ValueError(
                f"{source} contradict the roles, phases or marks of the label configuration at {illegal_count:,} of "
                f"{site_count:,} exon boundaries. {_explain_illegal_steps(config, selected)}"
            )
        if site_count >= MIN_SITE_COUNT:
            return


def _count_illegal_sites(config: LabelConfig, boundaries: Boundaries) -> tuple[int, int]:
    """Return the sites and the illegal sites of the first group that has too many; or all sites, and 0."""
    steps = slice(RADIUS - _STEP_RADIUS, RADIUS + _STEP_RADIUS)
    boundaries = take_rows(boundaries, boundaries.has_confident_id[:, RADIUS - 1 : RADIUS + 1].all(1))
    ids = boundaries.ids[:, steps]
    is_confident = boundaries.has_confident_id[:, steps]
    tracks = range(len(get_strand_configs(config)))
    kinds = np.stack([get_kinds(config, track) for track in tracks])[boundaries.track[:, None], ids]
    # Labels that give each role one id, as ``tracks(fine=False)`` does, claim no phase.
    has_phases = any(len(np.unique(ids[kinds == kind])) > len(tracks) for kind in (RoleKind.CDS, RoleKind.INTRON))
    legal_steps = np.stack([_build_legal_steps(config, track, has_phases) for track in tracks])
    is_legal = legal_steps[boundaries.track[:, None], ids[:, :-1], ids[:, 1:]]
    is_illegal = (~is_legal & is_confident[:, :-1] & is_confident[:, 1:]).any(1)

    groups = [(np.ones_like(is_illegal), _MIN_SHARE)]
    left = kinds[:, _STEP_RADIUS - 1]
    right = kinds[:, _STEP_RADIUS]
    groups += [((left == kind) & (right == RoleKind.CDS), _MIN_SHARE_OF_KIND) for kind in RoleKind]
    groups += [((left == RoleKind.CDS) & (right == kind), _MIN_SHARE_OF_KIND) for kind in RoleKind]
    for is_member, min_share in groups:
        site_count = int(is_member.sum())
        illegal_count = int((is_member & is_illegal).sum())
        if site_count >= MIN_SITE_COUNT and site_count - illegal_count < min_share * site_count:
            return site_count, illegal_count
    return len(ids), 0


def _build_legal_steps(config: LabelConfig, track: int, has_phases: bool) -> np.ndarray:
    """Return ``[id, next id]``: whether a gene can have that step. Without `has_phases`, only roles are read."""
    kinds = get_kinds(config, track)
    strand_config = get_strand_configs(config)[track]
    is_intron = kinds == RoleKind.INTRON
    is_cds = kinds == RoleKind.CDS
    is_background = kinds == RoleKind.BACKGROUND
    is_illegal = np.outer(is_background, is_intron) | np.outer(is_intron, is_background)
    if not has_phases:
        return ~is_illegal
    phases = np.array([(strand_config.phases or {}).get(label, _NO_PHASE) for label in range(ID_COUNT)])
    marks = np.array([(strand_config.marks or {}).get(label, "") for label in range(ID_COUNT)])
    is_outside = ~is_intron & ~is_cds
    is_known = is_outside | (phases != _NO_PHASE)
    # Outside a CDS, the coding bases so far are a multiple of 3.
    phases = np.where(is_outside, 0, phases)
    is_illegal |= np.outer(is_known, is_known) & (((phases + is_cds) % 3)[:, None] != phases)
    is_illegal &= ~(np.outer(kinds == RoleKind.EXON, is_intron) | np.outer(is_intron, kinds == RoleKind.EXON))
    is_illegal |= np.outer(marks == "before_intron", ~is_intron) | np.outer(~is_intron, marks == "after_intron")
    is_illegal |= np.outer(is_outside, marks == "stop") | np.outer(marks == "start", is_outside)
    return ~is_illegal


def _explain_illegal_steps(config: LabelConfig, boundaries: Boundaries) -> str:
    """Return a hint that names the direction or the presets under which the ids at `boundaries` are legal."""

    def is_consistent(candidate_config: LabelConfig, candidate_boundaries: Boundaries) -> bool:
        has_roles = build_codes_by_id(candidate_config).keys() >= set(np.unique(candidate_boundaries.ids).tolist())
        has_tracks = len(get_strand_configs(candidate_config)) == len(get_strand_configs(config))
        return has_roles and has_tracks and not _count_illegal_sites(candidate_config, candidate_boundaries)[1]

    reversed_boundaries = boundaries._replace(
        ids=boundaries.ids[:, ::-1], has_confident_id=boundaries.has_confident_id[:, ::-1]
    )
    if is_consistent(config, reversed_boundaries):
        return "They fit when read backwards, so the rows have the wrong direction: each strand reads 5′→3′."
    presets = [LabelConfig.preset(name) for name in PRESETS]  # type: ignore[arg-type]
    names = [
        name
        for name, preset in zip(PRESETS, presets, strict=True)
        if preset.phases and is_consistent(preset, boundaries)
    ]
    if names:
        return f"They fit the preset {' or '.join(map(repr, names))}."
    return "Use the preset that the model was trained with, or give LabelConfig the model's ids, phases and marks."
