"""Two annotations compared as sets, isoforms included."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from .._engine.levels import Levels, Tolerance, compute_level_scores, validate_tolerance
from .._errors import Message, check_choice, make_value_error
from .._labels import Scope
from .._warning_categories import AnnotationWarning
from ..data._annotation import Annotation, read_annotation
from ..data._cds_repair import reconcile_stop_codons, repair_with_genome
from ..data._chains import Chains
from ..data._genome import Genome
from ..data._names import check_known_names, match_similar_names, parse_sequence_names
from ..data._transcripts import TranscriptTable
from ..decode._genetic_codes import STANDARD_STOPS
from .levels import LevelItems, count_levels, match_chains

Source = Annotation | str | os.PathLike[str]


def compare_annotations(
    preds: Source,
    target: Source,
    evaluation_scope: Scope = "cds",
    *,
    rename: Mapping[str, str] | None = None,
    sequences: Sequence[str] | None = None,
    terminal_tolerance: Tolerance = 0,
) -> Levels:
    """Return ``tp``, ``fp``, ``fn``, ``precision``, ``recall`` and ``f1`` at each of six levels, from base to locus.

    Args:
        preds, target: paths of GFF3 or GTF files, or results of `read_annotation`.
        evaluation_scope: ``"cds"`` (with the stop codon), or ``"transcript_exon"``.
        rename: new names for sequences of ``preds``, such as ``{"1": "chr1"}``.
        sequences: compare only on these sequences, such as the held-out ones.
        terminal_tolerance: as for `GeneMatch`. It applies to the exon, transcript and locus levels.
    """
    tolerance = validate_tolerance(terminal_tolerance)
    preds, target = prepare_annotation_pair(preds, target, evaluation_scope, rename, sequences)
    predicted, true = map(LevelItems, _to_global_chains(preds.table, target.table, evaluation_scope))
    return compute_level_scores(count_levels(predicted, true, np.zeros(1, dtype=np.int64), tolerance)[0])


def prepare_annotation_pair(
    preds: Source,
    target: Source,
    scope: str,
    rename: Mapping[str, str] | None,
    sequences: Sequence[str] | None,
    genome: Genome | None = None,
    stop_codons: Collection[str] = STANDARD_STOPS,
    sequences_argument: str = "sequences",
) -> tuple[Annotation, Annotation]:
    """Read `preds` and `target`, check their sequence names, repair their stop codons, and select `sequences`.

    `rename` also applies to `genome`. Sequences that `genome` lacks are removed from both annotations.
    `sequences_argument` is the name that error messages give to `sequences`.
    """
    check_choice("evaluation_scope", scope, ("cds", "transcript_exon"))
    preds, target = (file if isinstance(file, Annotation) else read_annotation(file) for file in (preds, target))
    if genome is not None:
        preds = preds.copy_with(
            lengths=preds.sequence_lengths | genome.lengths
        )  # so it knows the sequences without genes too
    preds = preds.renamed(rename or {})
    names = None if sequences is None else parse_sequence_names(sequences)
    if len(preds) or not (preds.may_be_empty or preds.is_filtered):
        preds.require_scope(scope)
    target.require_scope(scope)
    if preds.sequence_names:
        _check_names(preds, target, names)
    known = [*target.sequence_names, *preds.sequence_names, *target.sequence_lengths, *preds.sequence_lengths]
    if genome is not None:
        genome_lengths = get_renamed_lengths(genome, rename)
        _check_genome_names(preds, target, genome_lengths, names)
        preds, target = (select_sequences(annotation, genome_lengths) for annotation in (preds, target))
        old_names = {new: old for old, new in (rename or {}).items() if old in genome.lengths}
        preds, target = (
            _repair_with_renamed_genome(old_names, annotation, genome, stop_codons) for annotation in (preds, target)
        )
    preds, target, warning = reconcile_stop_codons(preds, target)
    if warning:
        warnings.warn(warning, AnnotationWarning, stacklevel=3)
    if names is None:
        _warn_of_absent_sequences(preds, target)
        return preds, target
    check_known_names(names, known, f"{target.source} or {preds.source}", sequences_argument)
    return preds.copy_with(table=preds.table.select_sequences(names)), target.copy_with(
        table=target.table.select_sequences(names)
    )


def get_renamed_lengths(genome: Genome, rename: Mapping[str, str] | None) -> dict[str, int]:
    """Return the length of each sequence of `genome`, by its name after `rename`."""
    return {(rename or {}).get(name, name): length for name, length in genome.lengths.items()}


def select_sequences(annotation: Annotation, names: Collection[str]) -> Annotation:
    """Return `annotation` without the transcripts and lengths of the sequences that are not in `names`."""
    table = annotation.table.select_sequences([name for name in annotation.sequence_names if name in names])
    lengths = {name: length for name, length in annotation.sequence_lengths.items() if name in names}
    return annotation.copy_with(table=table, lengths=lengths)


def _check_genome_names(
    preds: Annotation, target: Annotation, genome_lengths: Mapping[str, int], selected_names: list[str] | None
) -> None:
    """Raise if a sequence that the genome lacks appears to be in it under another name, or if it lacks them all.

    The evidence is a similar name, an equal length, or predictions on the sequence, which need its DNA.
    """
    requested = selected_names or target.sequence_names
    named = {*target.sequence_names, *target.sequence_lengths}
    absent = [name for name in requested if name in named and name not in genome_lengths]
    unnamed = [name for name in genome_lengths if name not in named]
    lacks_all_sequences = bool(absent) and not any(name in genome_lengths for name in requested)
    if absent and unnamed:
        by_length = {genome_lengths[name]: name for name in unnamed}
        predicted_counts = preds.table.count_by_sequence()
        aliases = (
            match_similar_names(unnamed, absent)
            or {
                by_length[target.sequence_lengths[name]]: name
                for name in absent
                if target.sequence_lengths.get(name) in by_length
            }
            or dict(
                zip(
                    unnamed,
                    (name for name in absent if lacks_all_sequences or predicted_counts.get(name)),
                    strict=False,
                )
            )
        )
        if aliases:
            old, new = next(iter(aliases.items()))
            raise make_value_error(
                "{genome} lacks the sequence {!r} of {}, and has {!r}; if they are of one assembly, map the names, say "
                "with {rename}, or else choose {sequences}",
                new,
                target.source,
                old,
                rename={old: new},
            )
    if lacks_all_sequences:
        raise make_value_error(
            "{genome} has none of the sequences to score, such as {!r} of {}", absent[0], target.source
        )


def _repair_with_renamed_genome(
    old_names: Mapping[str, str], annotation: Annotation, genome: Genome, stop_codons: Collection[str]
) -> Annotation:
    """Apply `repair_with_genome` to `annotation`. `old_names` maps its sequence names to those in `genome`."""
    names = annotation.sequence_names
    renamed_table = annotation.table.rename_sequences([old_names.get(name, name) for name in names])
    return annotation.copy_with(
        table=repair_with_genome(annotation.copy_with(table=renamed_table), genome, stop_codons).table.rename_sequences(
            names
        )
    )


def match_transcript_rows(
    preds: TranscriptTable, target: TranscriptTable, scope: str, tolerance: Tolerance
) -> list[np.ndarray]:
    """Return for each row of `preds`, and for each row of `target`, whether it matches any row of the other."""
    flags = [table.has_sections(scope) for table in (preds, target)]
    for side_flags, matches in zip(
        flags, match_chains(*_to_global_chains(preds, target, scope), tolerance), strict=True
    ):
        side_flags[np.flatnonzero(side_flags)] = matches
    return flags


def count_on_absent_sequences(preds: Annotation, target: Annotation) -> dict[str, int]:
    """Return the transcript count of each sequence of `target` that has transcripts and is absent from `preds`."""
    named = set(preds.sequence_names)
    return {name: count for name, count in target.table.count_by_sequence().items() if count and name not in named}


def count_on_unknown_sequences(preds: Annotation, target: Annotation) -> dict[str, int]:
    """Return the transcript count of each sequence of `preds` that has transcripts and is unknown to `target`."""
    known = {*target.sequence_names, *target.sequence_lengths}
    return {name: count for name, count in preds.table.count_by_sequence().items() if count and name not in known}


def _to_global_chains(preds: TranscriptTable, target: TranscriptTable, scope: str) -> tuple[Chains, Chains]:
    """Return the sections in `scope` of `preds` and `target`, on a global axis that concatenates all strands."""
    names = dict.fromkeys([*preds.sequence_names, *target.sequence_names])
    index_by_name = {name: index for index, name in enumerate(names)}
    strand_lengths = np.zeros(2 * len(index_by_name), dtype=np.int64)
    sides = []
    for table in (preds, target):
        rows = table.has_sections(scope)
        chains = table.chains.take(table.get_chain_indices(scope)[rows])
        sequences = np.array([index_by_name[name] for name in table.sequence_names], dtype=np.int64)[table["sequence"]]
        strands = (2 * sequences + table.is_minus)[rows]
        np.maximum.at(strand_lengths, strands, chains.extents[1] + 1)
        sides.append((chains, strands))
    predicted, true = (
        chains.shift_chains((np.cumsum(strand_lengths) - strand_lengths)[strands]) for chains, strands in sides
    )
    return predicted, true


def _warn_of_absent_sequences(preds: Annotation, target: Annotation) -> None:
    """Warn if `preds` is empty, or omits sequences that have at least a tenth of the transcripts of `target`."""
    absent = count_on_absent_sequences(preds, target)
    if absent and not preds.sequence_names:
        warnings.warn(
            f"{preds.source} predicts no gene, so the true ones all count as missed", AnnotationWarning, stacklevel=4
        )
    elif absent and 10 * sum(absent.values()) >= len(target):
        cause = (
            f"{preds.source} leaves out {len(absent):,} sequence(s), such as {next(iter(absent))!r}, that hold "
            f"{sum(absent.values()):,} of the {len(target):,} transcripts of {target.source}. Those count as missed"
        )
        warnings.warn(
            Message("{}; to score held-out sequences alone, name them in {sequences}", cause),
            AnnotationWarning,
            stacklevel=4,
        )


def _check_names(preds: Annotation, target: Annotation, selected_names: list[str] | None) -> None:
    """Raise ValueError if `preds` and `target` appear to name a sequence differently.

    Its genes would count as both false positives and false negatives. `selected_names` limits the sequences to check.
    """
    predicted_names = preds.sequence_names
    target_names = target.sequence_names
    common = set(predicted_names) & set(target_names)
    aliases = match_similar_names(
        *([name for name in names if name not in common] for names in (predicted_names, target_names))
    )
    files = f"{preds.source} and {target.source}"
    if not common and not target.sequence_lengths.keys() >= set(predicted_names):
        cause = f"{files} have no sequence name in common (as {predicted_names[0]!r} and {target_names[0]!r})"
        raise ValueError(_add_rename_hint(cause, aliases or {predicted_names[0]: target_names[0]}))
    if aliases := {
        old: new
        for old, new in aliases.items()
        if selected_names is None or old in selected_names or new in selected_names
    }:
        raise ValueError(_add_rename_hint(f"{files} seem to name {len(aliases):,} sequence(s) differently", aliases))

    absent = [
        name for name in count_on_absent_sequences(preds, target) if selected_names is None or name in selected_names
    ]
    unknown_counts = count_on_unknown_sequences(preds, target)
    # A single gene on an unknown sequence is not enough evidence.
    if absent and (count := sum(unknown_counts.values())) > 1 and 10 * count >= len(preds):
        cause = (
            f"{preds.source} has {count:,} of its {len(preds):,} transcripts on sequences that {target.source} lacks, "
            f"such as {next(iter(unknown_counts))!r}, and no row on {absent[0]!r}, so the names probably differ"
        )
        raise make_value_error("{}; map them with {rename}, or name the sequences that both have in {sequences}", cause)


def _add_rename_hint(cause: str, names: dict[str, str]) -> str:
    """Return the message `cause` with a hint to pass `names` as ``rename``. It shows at most 30 names."""
    shown = dict(itertools.islice(names.items(), 30))
    overflow_text = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return Message(
        "{}; if they are of one assembly, map the names, say with {rename}{}", cause, overflow_text, rename=shown
    )
