"""Diagnostics, shared by several families, for scores that are artefacts of the input."""

from __future__ import annotations

from ..._errors import LABEL_CONFIG, Message
from ..._labels import Role
from ..._ops.count.columns import Column
from ..counters import Counters
from ..intervals import Range
from ..ratios import Counts
from ..tables import STOP_CODON, Tables

#: Each such row fails its chains, so even a small share moves the rates.
_MIN_MULTI_GENE_FRACTION = 0.05
#: Predictions count as fragments from this many per true feature, and from this many in total.
_MIN_FRAGMENT_RATIO = 5
_MIN_FRAGMENT_COUNT = 100


def describe_missing_exons(target_count: int) -> str | None:
    """Return a note if `target_count`, the number of target features, is 0."""
    if target_count:
        return None
    return Message(
        "The target holds no exon under these label ids, so the exon and gene scores say nothing about the model. "
        "Check that {}, or the preset, fits the data, and that no mask is inverted.",
        LABEL_CONFIG,
    )


def describe_fragmentation(predicted: int, true: int, noun: str) -> str | None:
    """Return a note if the `predicted` count far exceeds the `true` count. `noun` names the features."""
    if not true or predicted < max(_MIN_FRAGMENT_RATIO * true, _MIN_FRAGMENT_COUNT):
        return None
    return (
        f"The prediction has {predicted:,} {noun} where the target has {true:,}, so most are fragments. The argmax of "
        "a network's scores seldom holds a whole gene. To score legal genes, give the metric or evaluate() the scores, "
        "with decoder=Decoder(label_config) and dna=."
    )


def count_gene_ends(counters: Counters, right_but_for_end: Column, end_offset: Column) -> None:
    """Count the genes that match up to their end, and those of them whose `end_offset` is one codon."""
    counters.add("right_but_for_end", right_but_for_end)
    counters.add("end_off_by_codon", right_but_for_end & (abs(end_offset) == STOP_CODON))


def describe_stop_codon_mismatch(counts: Counts) -> str | None:
    """Return a note if most otherwise correct genes in `counts` end exactly one codon off."""
    shifted_count = int(counts["end_off_by_codon"])
    genes = int(counts["right_but_for_end"])
    if 2 * shifted_count <= genes:
        return None
    return Message(
        "Most genes that are otherwise right end exactly 3 bases off ({:,} of {:,}). Probably one track includes "
        "the stop codon and the other does not. Pass {stop_codon}, which corrects every score; {terminal_tolerance} "
        "corrects the gene_* scores alone.",
        shifted_count,
        genes,
        stop_codon="either",
        terminal_tolerance=3,
    )


def describe_truncation(truncated: int, kept: int) -> str | None:
    """Return a note if the `truncated` gene count exceeds the `kept` gene count."""
    if truncated <= kept:
        return None
    return Message(
        "Most genes are truncated by the edge of a row ({:,} of {:,}) and were left out, so the gene scores are "
        "about the short ones. Use longer windows or Stitched. If rows are cut to fit their genes, pass {truncated}.",
        truncated,
        truncated + kept,
        truncated="score",
    )


def count_multi_gene_sequences(tables: Tables, counters: Counters, sections: Range) -> None:
    """Count the sequences that have background between the first and last of their GT `sections`."""
    first, last = (tables.gt.sections.runs.first[section] for section in (sections.first, sections.last))
    background = tables.gt.has(Role.NONCODING).cumsum()
    counters.add("several_genes", (sections.size > 1) & (background[first] != background[last]))


def describe_multi_gene_sequences(counts: Counts, transcripts: int) -> str | None:
    """Return a note if multi-gene sequences make up at least `_MIN_MULTI_GENE_FRACTION` of `transcripts`."""
    multi_gene_count = int(counts["several_genes"])
    if not multi_gene_count or multi_gene_count < _MIN_MULTI_GENE_FRACTION * transcripts:
        return None
    return Message(
        "{:,} of the {:,} sequences with a gene hold several genes. The chain and transcript scores take each "
        "sequence for one transcript, so they measure the window. Pass {unit}, or read gene_f1.",
        multi_gene_count,
        transcripts,
        unit="gene",
    )
