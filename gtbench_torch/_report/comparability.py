"""Whether the scores of two reports are comparable: the same settings, the same sequences and the same truth."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from .._engine.arrays import hash_splitmix64
from .._engine.confidence_curve import CONFIDENCE_KEYS, REFERENCE_KEYS
from .._engine.families import GenesFamily, NucleotidesFamily, TransitionsFamily
from .._engine.family import Family, get_option_defaults
from .._engine.gene_scalars import OUTCOME_BY_KEY
from .._engine.loci import find_occupied_intervals
from .._engine.records import SEQUENCES
from .._engine.tables import STOP_CODON
from .._labels import EXONIC_ROLES, UTR_ROLES, LabelConfig, Role, build_codes_by_id, get_roles
from ..data._chains import Chains, merge_sorted_intervals, sort_endpoints
from ..data._transcripts import TranscriptTable
from .pairing import align_on_genome, cache_by_pair, get_sequence_keys, have_equal_sequences, make_sequence_error
from .report import BACKGROUND_DEPENDENT_KEYS, Report
from .tracks import compute_target_fingerprints

#: How a message refers to each of the two reports.
ReportNames = tuple[str, str]
_DataCheck = Callable[[Report, Report, ReportNames], None]

#: Options of families that only add or remove keys.
_KEY_SELECTING_OPTIONS = ("intron_chain", "label_scores")
#: Scalars that depend on where the scored regions are divided into sequences, whatever the ``unit``.
_PER_SEQUENCE_KEYS = ("phase_in_frame_rate", "phase_skipped_rate", "length_emd_mean")
#: Scalars whose denominators count items of the target alone.
_TARGET_COUNT_KEYS = ("nucleotide_recall", "perfect_boundary_hit_recall", "gene_truncated_rate")
#: The role code of each id in the labels of annotations that are scored without a ``label_config``.
_ANNOTATION_CODES = {0: (1,), 1: (2,), 2: (3,)}
_LABEL_CONFIG_HINT = "for an annotation, pass the model's labels, as in evaluate(annotation, reference, label_config)"


def check_comparable(a: Report, b: Report, keys: Collection[str], names: ReportNames = ("a", "b")) -> None:
    """Raise `ValueError` if anything but the predictions makes the scalars `keys` differ between `a` and `b`.

    Both reports must have all `keys`. Where one lacks details, the counts of the truth stand in for its content.
    """
    _check_settings(a, b, keys, names)
    passed_checks = _get_passed_checks(a, b)
    for check in _select_data_checks(a, b, keys):
        if check not in passed_checks:
            check(a, b, names)
            passed_checks.add(check)
    if background_keys := [key for key in keys if key in BACKGROUND_DEPENDENT_KEYS]:
        _check_lengths(a, b, background_keys[0], names)
    for key in keys:
        if cause := find_track_conflict(a, b, key):
            raise ValueError(f"{key} cannot be compared between {names[0]} and {names[1]}, as {cause}")


def _select_data_checks(a: Report, b: Report, keys: Collection[str]) -> Iterator[_DataCheck]:
    """Yield the checks that `a` and `b` have the same sequences and the same truth, as far as `keys` depend on it."""
    if not _have_references(a, b):
        yield _check_targets if a.records is not None and b.records is not None else _check_target_counts
    elif a.reference is None or b.reference is None:
        yield _check_reference_counts
    else:
        yield _check_coverage
        # The families see only the targets, in which each prediction has selected its nearest isoforms.
        if any(key in REFERENCE_KEYS for key in keys) or not _have_equal_targets(a, b):
            yield _check_references


@cache_by_pair
def _get_passed_checks(_a: Report, _b: Report) -> set[_DataCheck]:
    """Return the mutable set of the checks that two reports have passed. Each reads all their data."""
    return set()


def find_track_conflict(a: Report, b: Report, key: str) -> str | None:
    """Return why the label tracks of `a` and `b` give `key` different meanings, or None. No level depends on them."""
    if key in REFERENCE_KEYS or (family := find_family(a, key)) is None:
        return None
    labels = f"their labels have the roles {a.label_names} and {b.label_names}"
    is_about_roles = family.name == TransitionsFamily.name or (
        family.name == NucleotidesFamily.name and not key.startswith("nucleotide_")
    )
    if is_about_roles and a.label_names != b.label_names:
        return f"{labels}; choose other keys, or {_LABEL_CONFIG_HINT}"
    if not _have_references(a, b):
        return None
    hint = f"choose levels such as locus_f1, or {_LABEL_CONFIG_HINT}"
    if _get_track_features(a.label_config) != _get_track_features(b.label_config):
        return f"{labels}, which hold different genes of the reference; {hint}"
    is_truncated_alike = getattr(family, "truncated", None) == getattr(find_family(b, key), "truncated", None)
    if not is_truncated_alike and _count_truncated_genes(a) != _count_truncated_genes(b):
        return f"only one skips the true genes that touch the end of a sequence; {hint}"
    if key in _PER_SEQUENCE_KEYS and a.n_sequences != b.n_sequences:
        return f"it is about whole sequences, and the reports cut theirs differently; {hint}"
    return None


def find_family(report: Report, key: str) -> Family | None:
    """Return the family or stage that gives `key`, or None if the state of `report` was stored without it."""
    # These follow from the genes that the same family or stage lists.
    key = "locus_f1" if key in CONFIDENCE_KEYS else "gene_f1" if key in OUTCOME_BY_KEY else key
    return next(
        (item.family for item in report.family_scores.values() if key in item.family.scalars(item.counts)), None
    )


def _have_references(a: Report, b: Report) -> bool:
    return a.layout.settings.levels is not None and b.layout.settings.levels is not None


# Settings


def _check_settings(a: Report, b: Report, keys: Collection[str], names: ReportNames) -> None:
    def check_option(option: str, left: Any, right: Any) -> None:
        if left != right:
            raise ValueError(
                f"{names[0]} and {names[1]} have {'an' if option[0] in 'aeio' else 'a'} {option} of {left!r} and of "
                f"{right!r}, which alone makes their scores differ; score both with the same {option}"
            )

    # Labels whose only exonic role is the CDS score the same in either scope.
    if _has_only_cds_in_scope(a.label_config) != _has_only_cds_in_scope(b.label_config):
        check_option("evaluation_scope", a.label_config.evaluation_scope, b.label_config.evaluation_scope)
    check_option("stop_codon", a.layout.settings.stop_codon, b.layout.settings.stop_codon)
    ignored = set(_KEY_SELECTING_OPTIONS)
    if _have_references(a, b):
        check_option(
            "terminal_tolerance", a.terminal_tolerance, b.terminal_tolerance
        )  # it also selects the families' isoforms
        ignored.add("reference")  # a fingerprint, which also covers sequences that were not scored
        if _has_complete_sequences(a) or _has_complete_sequences(b):
            ignored.add("truncated")
    for left, right in {(find_family(a, key), find_family(b, key)): None for key in keys}:
        if left is not None and right is not None:
            for option in get_option_defaults(type(left)):
                if option not in ignored and (option, getattr(left, "unit", None)) != ("truncated", "sequence"):
                    check_option(option, getattr(left, option), getattr(right, option, None))


def _has_complete_sequences(report: Report) -> bool:
    """Return whether `report` may be that of `evaluate` without regions or labels, which has ``truncated="score"``."""
    levels = report.layout.settings.levels
    if levels is None or levels.truncated != "score" or report.decoder is not None:
        return False
    if build_codes_by_id(report.label_config) != _ANNOTATION_CODES:
        return False
    if report.records is None:
        return True
    lengths: Counter[tuple[Any, int]] = Counter()
    ends: dict[tuple[Any, int], int] = {}
    for name, start, end, reverse in get_sequence_keys(report):
        lengths[name, reverse] += end - start
        ends[name, reverse] = max(end, ends.get((name, reverse), 0))
    return lengths == ends


def _has_only_cds_in_scope(config: LabelConfig) -> bool:
    return config.evaluation_scope == "cds" or not {Role.EXON, *UTR_ROLES}.intersection(get_roles(config))


def _get_track_features(config: LabelConfig) -> tuple[bool, ...]:
    """Return whether the labels of `config` hold non-coding transcripts, 5′ UTRs, 3′ UTRs and introns."""
    roles = set(get_roles(config))
    has_utrs = (bool(roles & {role, Role.UTR}) for role in (Role.FIVE_PRIME_UTR, Role.THREE_PRIME_UTR))
    return Role.EXON in roles, *has_utrs, Role.INTRON in roles


def _count_truncated_genes(report: Report) -> int:
    return int(report.family_counts.get(GenesFamily.name, {}).get("truncated", 0))


# Reports whose truth is their target


def _check_targets(a: Report, b: Report, names: ReportNames) -> None:
    """Raise unless both have the same sequences, in any order; and where their roles agree, the same targets."""
    is_numbered = any(all(isinstance(name, int) for name in report.sequence_ids) for report in (a, b))
    sequences = get_sequence_keys(a), get_sequence_keys(b)
    # Row numbers depend on the order of the batches, so they identify no sequence.
    identities = [[key[is_numbered:] for key in keys] for keys in sequences]
    if unpaired := _find_unpaired(*identities):
        side, index = unpaired
        raise make_sequence_error(sequences[side][index], f"is only in {names[side]}", names)
    if a.label_names == b.label_names and (unpaired := _find_unpaired(*map(_pair_with_targets, (a, b), identities))):
        side, index = unpaired
        raise make_sequence_error(sequences[side][index], "has another target in each", names)


def _pair_with_targets(report: Report, identities: list[Any]) -> list[Any]:
    """Return each of `identities`, one for each sequence of `report`, with the fingerprint of its target."""
    return list(zip(identities, compute_target_fingerprints(report).tolist(), strict=True))


def _find_unpaired(left: list[Any], right: list[Any]) -> tuple[int, int] | None:
    """Return the side, 0 or 1, and the index of an item that occurs more often in its list than in the other."""
    for side, (items, others) in enumerate(((left, right), (right, left)) if left != right else ()):
        if surplus := Counter(items) - Counter(others):
            return side, max(index for index, item in enumerate(items) if item in surplus)
    return None


def _check_target_counts(a: Report, b: Report, names: ReportNames) -> None:
    counts = {"sequences": (a.n_sequences, b.n_sequences)}
    # A reference replaces the target, and other roles may come with another choice of isoforms.
    if a.label_names == b.label_names and a.terminal_tolerance is None and b.terminal_tolerance is None:
        for key, noun in zip(_TARGET_COUNT_KEYS, ("true exonic bases", "true exons", "true genes"), strict=True):
            if key in a.ratios and key in b.ratios:
                counts[noun] = int(a.ratios[key].denominator), int(b.ratios[key].denominator)
        if all(TransitionsFamily.name in report.family_counts for report in (a, b)):
            # Without the background and the introns, between which `infer_introns` moves positions.
            is_exonic = [role in EXONIC_ROLES for role in get_roles(a.label_config)]
            left, right = (
                int(report.family_counts[TransitionsFamily.name]["stable"][is_exonic].sum()) for report in (a, b)
            )
            counts["steps within true exons"] = left, right
    for noun, (left, right) in counts.items():
        if left != right and a.n_sequences and b.n_sequences:
            raise ValueError(
                f"{names[0]} and {names[1]} are on different sequences: they have {left:,} and {right:,} {noun}; "
                "score both on the same data"
            )


def _check_lengths(a: Report, b: Report, key: str, names: ReportNames) -> None:
    if a.records is None or b.records is None:
        return
    left, right = (
        int((table["end"] - table["start"]).sum())
        for table in (a.get_record_table(SEQUENCES), b.get_record_table(SEQUENCES))
    )
    if left != right:
        raise ValueError(
            f"{key} counts background, but {names[0]} and {names[1]} have scored {left:,} and {right:,} positions; "
            "score both on the same sequences or regions"
        )


# Reports with a reference


def _check_coverage(a: Report, b: Report, names: ReportNames) -> None:
    """Raise if one report has a true or predicted gene where the other was not scored."""
    if have_equal_sequences(a, b):
        return
    pair = align_on_genome(a, b)
    for side, (report, other) in enumerate(((a, b), (b, a))):
        if (
            other.unknown_length_sequence is not None
        ):  # it covers complete sequences, on which the references must agree
            continue
        scored = pair[side]
        covered = pair[1 - side]
        starts, ends = merge_sorted_intervals(*sort_endpoints(covered.offsets, covered.offsets + covered.lengths))
        genes = np.hstack(find_occupied_intervals(scored))
        index = starts.searchsorted(genes[0], side="right") - 1
        uncovered = genes[0][genes[1] > np.append(ends, -1)[index]]
        order = np.argsort(scored.offsets)
        indices = order[np.unique(scored.offsets[order].searchsorted(uncovered, side="right") - 1)]
        keys = get_sequence_keys(report)
        exempt_names = _find_geneless_sequences(report, other)
        if key := next((keys[index] for index in indices if str(keys[index][0]) not in exempt_names), None):
            raise make_sequence_error(
                key,
                f"has genes in {names[side]} where the other was not scored; give evaluate the sequences= or regions= "
                "of the model's windows",
                names,
            )


def _find_geneless_sequences(report: Report, other: Report) -> set[str]:
    """Return the sequences of `report` that `other` may lack only because neither it nor the reference has genes there.

    Between annotations, `evaluate` scores each sequence that either file names.
    """
    assert report.reference is not None
    if not (_has_complete_sequences(report) and _has_complete_sequences(other)):
        return set()
    names_with_genes = {name for name, count in report.reference.table.count_by_sequence().items() if count}
    return set(map(str, report.sequence_ids)) - names_with_genes - set(map(str, other.sequence_ids))


def _have_equal_targets(a: Report, b: Report) -> bool:
    if a.label_names != b.label_names or not have_equal_sequences(a, b):
        return False
    return _find_unpaired(*(_pair_with_targets(report, get_sequence_keys(report)) for report in (a, b))) is None


def _check_references(a: Report, b: Report, names: ReportNames) -> None:
    """Raise if the references differ in a scored transcript.

    Gene names may differ. So may a stop codon, which each report has added where its input showed the need.
    """
    assert a.reference is not None and b.reference is not None
    tables = a.reference.table, b.reference.table
    scopes = a.label_config.evaluation_scope, b.label_config.evaluation_scope
    hashes = [_hash_transcripts(table, scope) for table, scope in zip(tables, scopes, strict=True)]
    unpaired = [np.flatnonzero(~np.isin(hashes[side], hashes[1 - side])) for side in (0, 1)]
    shortened = [_hash_transcripts(tables[side].take(unpaired[side]), scopes[side], STOP_CODON) for side in (0, 1)]
    for side, rows in enumerate(unpaired):
        rows = rows[~np.isin(shortened[side], hashes[1 - side]) & ~np.isin(hashes[side][rows], shortened[1 - side])]
        if len(rows):
            (transcript,) = tables[side].take(rows[:1]).rows
            sections = transcript.sections(scopes[side])
            raise ValueError(
                f"{names[0]} and {names[1]} have different references: a transcript on {transcript.sequence!r} from "
                f"{sections[0][0]} to {sections[-1][1]} ({transcript.strand}) is only in that of {names[side]}; "
                f"{_get_reference_hint(a, b)}"
            )


def _hash_transcripts(table: TranscriptTable, scope: str, trim_length: int = 0) -> np.ndarray:
    """Return a hash of each row's sequence, strand and sections, without `trim_length` bases at the 3′ end."""
    chains = table.chains.take(table.get_chain_indices(scope))
    sizes, starts, ends = _trim_chains(chains, table.is_minus, trim_length) if trim_length else chains
    sums = np.append(
        np.uint64(0), np.cumsum(hash_splitmix64(hash_splitmix64(~starts.astype(np.uint64)) + ends.astype(np.uint64)))
    )
    strands = np.fromiter(map(hash, table.sequence_names), np.int64)[table["sequence"]] ^ table.is_minus
    return np.diff(sums[np.append(0, np.cumsum(sizes))]) + hash_splitmix64(strands.astype(np.uint64))


def _trim_chains(chains: Chains, is_minus: np.ndarray, trim_length: int) -> Chains:
    """Return `chains` without their last `trim_length` bases in reading direction, which an intron may divide."""
    for _ in range(trim_length):
        starts, ends = chains.extents
        chains = chains.clip_chains(starts + is_minus, ends - ~is_minus)
    return chains


def _check_reference_counts(a: Report, b: Report, names: ReportNames) -> None:
    """Raise if the numbers of true items differ by more than added stop codons explain."""
    counts = {
        noun: [int(report.ratios[f"{level}_recall"].denominator) for report in (a, b)]
        for level, noun in (("locus", "loci"), ("transcript", "transcripts"), ("base", "bases"))
    }
    for noun, (left, right) in counts.items():
        if abs(left - right) > (STOP_CODON * counts["transcripts"][0] if noun == "bases" else 0):
            raise ValueError(
                f"{names[0]} and {names[1]} have different references, sequences or regions, with {left:,} and "
                f"{right:,} true {noun}; {_get_reference_hint(a, b)}"
            )


def _get_reference_hint(a: Report, b: Report) -> str:
    hint = "score both against one reference, on the same sequences"
    is_reduced = _get_track_features(a.label_config) != _get_track_features(b.label_config)
    if is_reduced and not (_has_only_cds_in_scope(a.label_config) and _has_only_cds_in_scope(b.label_config)):
        return f"{hint} and in labels that hold the same transcripts: {_LABEL_CONFIG_HINT}"
    return hint
