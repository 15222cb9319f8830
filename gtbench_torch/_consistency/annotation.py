"""Check that an annotation matches the DNA that it is used with, and the decoder's genetic code."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..decode._genetic_codes import STANDARD_STOPS
from .signals import COMMON_SPLICE_MOTIFS, COMMON_START_CODON, MIN_SITE_COUNT, SignalMatches, match_words

#: One kind of signal with this share shows that the DNA is right, if it has this many sites. So an annotation passes
#: that has unusual introns, or many incomplete ends.
_MIN_SHARE = 0.5
_MIN_SUPPORT_COUNT = 10
#: With this many sites of each kind that has any, one kind must have this share. One wrong strand gives about half.
_LARGE_SITE_COUNT = 100
_MIN_LARGE_SHARE = 0.7
#: A genetic code is rejected if this many CDS, and this share of them, have a stop codon among their inner codons.
_MIN_INNER_STOP_COUNT = 5
_MIN_INNER_STOP_SHARE = 0.1


class SiteBases(NamedTuple):
    """The bases ``[sites, bases]`` of one kind of site in reading direction, and each site's strand."""

    bases: np.ndarray
    strand: np.ndarray  # twice the index of its sequence, plus 1 for minus


class AnnotationSites(NamedTuple):
    """The DNA bases at an annotation's sites."""

    introns: SiteBases  # the first two bases and the last two
    start_codons: SiteBases
    stop_codons: SiteBases  # the last codon of a CDS and the next


def check_annotation_sites(
    sites: AnnotationSites,
    sequence_names: Sequence[str],
    names: tuple[str, str],
    stop_codons: Collection[str] = STANDARD_STOPS,
    splice_motifs: Collection[str] = (),
) -> None:
    """Raise a ValueError if the DNA lacks the signals at `sites`: in all, on either strand, or on any one sequence.

    `names` are what the message calls the annotation and the DNA.
    """
    stop_codons = {*STANDARD_STOPS, *stop_codons}
    last_codon, next_codon = (match_words(bases, stop_codons) for bases in np.hsplit(sites.stop_codons.bases, 2))
    has_stop = last_codon.is_match | next_codon.is_match
    matches = (
        match_words(sites.introns.bases, {*COMMON_SPLICE_MOTIFS, *splice_motifs}),
        match_words(sites.start_codons.bases, [COMMON_START_CODON]),
        SignalMatches(has_stop, has_stop | (last_codon.is_known & next_codon.is_known)),
    )
    # [sequence, strand, kind of site, (matches, sites)]
    counts = np.zeros((len(sequence_names), 2, len(sites), 2), dtype=np.int64)
    for kind, (site_bases, flags) in enumerate(zip(sites, matches, strict=True)):
        for column, flag in enumerate(flags):
            counts[:, :, kind, column].flat = np.bincount(site_bases.strand[flag], minlength=2 * len(sequence_names))

    groups = np.concatenate([counts.sum((0, 1))[None], counts.sum(0), counts.sum(1)])
    match_counts, site_counts = np.moveaxis(groups, -1, 0)
    is_large = (site_counts >= _LARGE_SITE_COUNT).any(1, keepdims=True)
    supports = (site_counts >= _MIN_SUPPORT_COUNT) & (
        match_counts >= np.where(is_large, _MIN_LARGE_SHARE, _MIN_SHARE) * site_counts
    )
    has_support = supports.any(1) | (~is_large[:, 0] & (match_counts.sum(1) >= _MIN_SHARE * site_counts.sum(1)))
    if not (is_wrong := (site_counts.sum(1) >= MIN_SITE_COUNT) & ~has_support).any():
        return
    group = int(is_wrong.argmax())
    prefix = [
        "",
        "on the plus strand, ",
        "on the minus strand, ",
        *(f"on {name!r}, " for name in sequence_names),
    ][group]
    signals = "introns have a splice motif", "CDS start with ATG", "CDS end at a stop codon"
    shares = [
        f"{hits:,} of {total:,} {signal}" for (hits, total), signal in zip(groups[group], signals, strict=True) if total
    ]
    raise ValueError(
        f"{names[0]} does not fit {names[1]}: {prefix}only {', '.join(shares)}. They are probably of different "
        "assemblies or species, or the DNA is shifted, of the other strand or in another alphabet"
    )


def check_genetic_code(inner_codons: np.ndarray, annotation_name: str, stop_codons: Collection[str]) -> None:
    """Raise a ValueError if many CDS have one of `stop_codons` among their `inner_codons` ``[CDS, codons, 3]``."""
    cds_count, codon_count, _ = inner_codons.shape
    has_codon = {
        codon: match_words(inner_codons.reshape(-1, 3), [codon]).is_match.reshape(cds_count, codon_count).any(1)
        for codon in stop_codons
    }
    stop_count = int(np.any(list(has_codon.values()), axis=0).sum())
    if stop_count >= max(_MIN_INNER_STOP_COUNT, _MIN_INNER_STOP_SHARE * cds_count):
        codons = " or ".join(codon for codon, flags in has_codon.items() if 10 * flags.sum() > stop_count)
        raise ValueError(
            f"{stop_count:,} of {cds_count:,} sampled CDS of {annotation_name} have {codons} inside, which the decoder "
            "takes for a stop codon; pass the organism's genetic_code to Stitched or to the Decoder"
        )
