"""Parse the metadata of one row in each database's conventions: biotype, tags, partial ends and exceptions."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from .._transcripts import TranslationException
from . import arrow
from .attributes import KEYS, LINK_KEYS, METADATA_KEYS, AttributeValues
from .kinds import SEGMENT_CLASSES, get_segment_index
from .lines import SOURCES, Block
from .transl_except import parse_exceptions

_FALSE_VALUES = ("false", "0", "no")
#: Prodigal's values of ``partial``, with a digit for each side.
_LEFT_PARTIAL_VALUES = ("10", "11")
_RIGHT_PARTIAL_VALUES = ("01", "11")
_COMPLETE_VALUES = ("00", "false")


class FeatureMetadata(NamedTuple):
    """The metadata of one row."""

    #: The biotype of the feature, and that of its gene.
    biotype: str = ""
    gene_biotype: str = ""
    tags: tuple[str, ...] = ()
    is_pseudo: bool = False
    #: Ensembl's pseudogenes that code in some individuals, and of which some isoforms may code in all.
    is_polymorphic: bool = False
    is_trans_spliced: bool = False
    #: The row's one-based index among the rows of one feature, or 0.
    part: int = 0
    #: The feature is incomplete, or complete; or this row continues beyond its left or right end.
    is_partial: bool = False
    is_complete: bool = False
    open_left: bool = False
    open_right: bool = False
    #: The CDS lacks its 5′ end, or its 3′ end.
    no_cds_start: bool = False
    no_cds_end: bool = False
    #: One of `SEGMENT_CLASSES`; and whether the product needs V(D)J recombination, which names no class.
    segment_class: str = ""
    is_rearranged: bool = False
    #: From ``transl_table``, or 0; and from ``transl_except``.
    genetic_code: int = 0
    translation_exceptions: tuple[TranslationException, ...] = ()


class MetadataIndex:
    """Assigns an index to each distinct `FeatureMetadata` of a file. Index 0 is for a row without metadata."""

    def __init__(self) -> None:
        self.indices = {FeatureMetadata(): 0}

    def index_rows(self, block: Block, parsed: AttributeValues) -> np.ndarray:
        """Return the metadata index of each row of `block`, whose attribute values are `parsed`."""
        indices = parsed.indices[len(LINK_KEYS) :]
        used = np.flatnonzero(indices.max(axis=1) >= 0)
        if not (len(used) or block.source.any() or block.is_pseudo.any() or block.segment.any()):
            return np.zeros(len(block.kind), dtype=np.int32)
        # A transcript's rows mostly have equal metadata, so only the first row of each run is parsed.
        columns = np.vstack([block.source, block.is_pseudo, block.segment, indices[used]])
        is_first = np.append(True, (columns[:, 1:] != columns[:, :-1]).any(axis=0))
        sources, types, segments, *values = columns[:, is_first]
        texts = [_get_value_texts(parsed, value_indices) for value_indices in values]
        keys = tuple(KEYS[len(LINK_KEYS) + index] for index in used)
        rows = list(zip(sources.tolist(), types.tolist(), segments.tolist(), *texts, strict=True))
        index_by_row = {
            row: self.indices.setdefault(_parse_metadata(keys, *row), len(self.indices)) for row in dict.fromkeys(rows)
        }
        return np.fromiter(map(index_by_row.__getitem__, rows), np.int32)[np.cumsum(is_first) - 1]


def _get_value_texts(parsed: AttributeValues, indices: np.ndarray) -> list[str | None]:
    """Return the values of `parsed` at `indices`, with None for -1."""
    texts = np.full(len(indices), None)
    texts[indices >= 0] = np.array(arrow.to_list(parsed.values, indices[indices >= 0]), dtype=object)
    return texts.tolist()


@functools.lru_cache(maxsize=4096)
def _parse_metadata(
    keys: tuple[str, ...], source: int, has_pseudo_type: bool, type_segment: int, *texts: str | None
) -> FeatureMetadata:
    """Return the metadata of a row that has the values `texts` for `keys`, a subset of `METADATA_KEYS`."""
    present = {key: unquote(text) for key, text in zip(keys, texts, strict=True) if text is not None}
    values = dict.fromkeys(METADATA_KEYS, "") | present

    def is_set(key: str) -> bool:
        return key in present and present[key].lower() not in _FALSE_VALUES

    # Up to its release 75, Ensembl's GTF had the biotype in the second column.
    biotype = values["transcript_biotype"] or values["transcript_type"] or values["biotype"] or SOURCES[source]
    gene_biotype = values["gene_biotype"] or values["gene_type"] or values["locus_type"]
    pseudo = {name.lower() for name in (biotype, gene_biotype) if "pseudo" in name.lower()}
    is_polymorphic = pseudo == {"polymorphic_pseudogene"}
    # RefSeq writes "MANE Select", and GENCODE "MANE_Select".
    tags = tuple(dict.fromkeys("_".join(words) for tag in values["tag"].split(",") if (words := tag.split())))
    partial = values["partial"].lower()
    part = re.match(r"[0-9]{1,9}", values["part"])
    return FeatureMetadata(
        biotype,
        gene_biotype,
        tags,
        is_pseudo=is_set("pseudo") or is_set("pseudogene") or (bool(pseudo or has_pseudo_type) and not is_polymorphic),
        is_polymorphic=is_polymorphic,
        is_trans_spliced=is_set("trans_splicing") or bool(re.search("(?i)trans[-_ ]splic", values["exception"])),
        part=int(part[0]) if part else 0,
        is_partial=partial == "true",
        is_complete=partial in _COMPLETE_VALUES,
        open_left="start_range" in present or partial in _LEFT_PARTIAL_VALUES,
        open_right="end_range" in present or partial in _RIGHT_PARTIAL_VALUES,
        no_cds_start="cds_start_NF" in tags or is_set("cds_start_nf"),
        no_cds_end="cds_end_NF" in tags or is_set("cds_end_nf"),
        segment_class=SEGMENT_CLASSES[get_segment_index(biotype) or type_segment or get_segment_index(gene_biotype)],
        is_rearranged="rearrangement required" in values["exception"].lower(),
        genetic_code=int(values["transl_table"]) if re.fullmatch("[0-9]{1,4}", values["transl_table"]) else 0,
        translation_exceptions=parse_exceptions(values["transl_except"]),
    )
