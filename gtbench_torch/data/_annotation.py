"""`Annotation`: the transcripts of a file or of a prediction, with the names and lengths of their sequences."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .._compat.data import migrate_annotation_attributes
from .._errors import Message, check_choice, escape_unprintable, make_value_error, validate_integer
from .._labels import LabelConfig
from .._public import public
from .._warning_categories import AnnotationWarning
from ..decode._genetic_codes import STANDARD_CODE, lookup_stop_codons
from ._formats import read_file, write_file
from ._isoforms import is_longest
from ._label_tracks import LabelTracks
from ._predictions import extract_transcripts
from ._proteins import check_genetic_code, open_coding_genome, write_proteins
from ._reference_sites import check_against_genome
from ._transcripts import Transcript, TranscriptTable

if TYPE_CHECKING:
    from ..decode import Decoder

_SKIP_REASONS = "no_strand", "two_strands", "no_exons", "trans_spliced", "pseudogenes"
#: The key under which a pickle stores each of these attributes of an `Annotation`. The keys must not change.
_STATE_KEYS = {
    "table": "_table",
    "sequence_lengths": "_lengths",
    "may_be_empty": "_may_be_empty",
    "is_filtered": "_is_filtered",
}
_ATTRIBUTE_NAMES = {key: name for name, key in _STATE_KEYS.items()}


@public()
class Annotation:
    """Transcripts, from `read_annotation`, `from_labels` or ``Stitched.predictions()``. ``len`` is their number.

    Attributes:
        left_out: the numbers of transcripts with ``no_strand``, on ``two_strands``, with ``no_exons``, and
            ``trans_spliced``; and of ``pseudogenes`` that have CDS rows, which stay as non-coding transcripts.
    """

    #: Whether `filter` was applied to a non-empty table. An empty result is a valid prediction, but an invalid
    #: reference.
    is_filtered = False

    def __init__(
        self,
        source: str,
        table: TranscriptTable,
        left_out: Mapping[str, int] | None = None,
        lengths: Mapping[str, int] | None = None,
        may_be_empty: bool = False,
    ) -> None:
        self._source = source
        self.table = table.sort_by_sequence()
        self.left_out = dict.fromkeys(_SKIP_REASONS, 0) | dict(left_out or {})
        #: The length of each sequence for which it is known, with or without transcripts.
        self.sequence_lengths = dict(lengths or {})
        #: True for a prediction, which may have no gene. A file without one is invalid, unless `write` declared it
        #: empty.
        self.may_be_empty = may_be_empty

    def __getstate__(self) -> dict[str, Any]:
        state = {_STATE_KEYS.get(name, name): value for name, value in vars(self).items()}
        return state | {"_table": self.table.to_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate_annotation_attributes(self, state)
        vars(self).update({_ATTRIBUTE_NAMES.get(key, key): value for key, value in state.items()})
        self.table = TranscriptTable.from_state(state["_table"])
        self.left_out = dict.fromkeys(_SKIP_REASONS, 0) | self.left_out

    @classmethod
    def from_labels(
        cls,
        labels: Mapping[str, Any] | Mapping[tuple[str, str], Any] | Any,
        label_config: LabelConfig,
        *,
        sequence: str = "sequence",
        strand: Literal["+", "-"] = "+",
        start: int = 0,
    ) -> Annotation:
        """Return the genes of complete tracks: a transcript for each non-background interval that has an exon.

        Args:
            labels: ids from left to right on either strand: one track ``[L]``; ``[2, L]`` for plus and minus; or a
                mapping to such tracks from sequence names, or from pairs of a name and a strand.
            sequence, strand: used for a track whose key in `labels` does not give them.
            start: the zero-based coordinate of each track's first position.

        >>> config = LabelConfig(background_label=0, cds_label=1, intron_label=2)
        >>> Annotation.from_labels({"chr1": [0, 1, 1, 2, 1, 0]}, config).transcripts[0].cds
        ((1, 3), (4, 5))
        """
        if (start := validate_integer("start", start)) < 0:
            raise ValueError(f"start must not be negative, but is {start}")
        tables = []
        for key, track in labels.items() if isinstance(labels, Mapping) else [(sequence, labels)]:
            name, track_strand = key if isinstance(key, tuple) else (key, strand)
            check_choice("strand", track_strand, "+" if label_config.reverse_strand else "+-")
            tables.append(extract_transcripts(str(name), track, label_config, track_strand, start))
        return Annotation.from_predictions("the labels", tables)

    @classmethod
    def from_predictions(
        cls,
        source: str,
        tables: Sequence[TranscriptTable],
        sequence_names: Iterable[str] = (),
        decoder: Decoder | None = None,
    ) -> Annotation:
        """Return the predicted genes of `tables`, sorted by position on each sequence.

        `sequence_names` precede the names of the tables. The genes store the genetic code and the codons of `decoder`,
        for `write_proteins`.
        """
        table = TranscriptTable.concatenate_tables(tables, sequence_names)
        if decoder is not None:
            rules = decoder.rules
            codons = rules.start_codons, rules.stop_codons if decoder.has_explicit_stop_codons else ()
            table = table.replace_columns(
                # The default is not stated, as in RefSeq's files.
                genetic_code=np.full(len(table), 0 if rules.genetic_code == STANDARD_CODE else rules.genetic_code),
                decoder_codons=np.fromiter([codons], object).repeat(len(table)),
            )
        order = np.lexsort((table.is_minus, table.chains.take(table["exons"]).compute_ranks(), table["sequence"]))
        return cls(source, table.take(order).restrict_cuts_to_cds(), may_be_empty=True)

    @classmethod
    def from_transcripts(
        cls, source: str, transcripts: Iterable[Transcript], sequence_names: Iterable[str] = ()
    ) -> Annotation:
        """Return an annotation of `transcripts`. `sequence_names` precede the names of their sequences."""
        return cls(source, TranscriptTable.from_transcripts(list(transcripts), sequence_names))

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        source = escape_unprintable(self._source)
        return f"<Annotation of {source}: {len(self):,} transcripts on {len(self.sequence_names):,} sequences>"

    @property
    def source(self) -> str:
        """The file path or other origin of the annotation, for messages."""
        return self._source

    @property
    def sequence_names(self) -> list[str]:
        """Every sequence that a row names, in the file's order."""
        return list(self.table.sequence_names)

    @property
    def transcripts(self) -> list[Transcript]:
        """All transcripts, grouped by sequence."""
        return list(self.table.rows)

    def filter(self, predicate: Callable[[Transcript], object]) -> Annotation:
        """Return a copy with the transcripts for which `predicate` is true."""
        is_kept = np.array([bool(predicate(transcript)) for transcript in self.table.rows], dtype=bool)
        filtered = self.copy_with(table=self.table.take(is_kept))
        filtered.is_filtered |= bool(len(self))
        return filtered

    def longest_isoforms(self) -> Annotation:
        """Return a copy with one transcript per gene: that with the longest CDS, and on a tie the longest exons."""
        return self.copy_with(table=self.table.take(is_longest(self.table)))

    def tracks(self, label_config: LabelConfig, *, fine: bool = False) -> LabelTracks:
        """Return the label tracks under `label_config`, for any window. Build them once per data set.

        A role is written as its first id; with ``fine``, each base as the id that a model of the scheme trains on.
        """
        self.require_labelled_transcripts(label_config)
        return LabelTracks(self.table, label_config, fine)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write GFF3 or GTF, by the suffix of `path`; gzipped if ``.gz`` follows. A failure leaves the old file."""
        write_file(self.table, self.sequence_lengths, Path(path))

    def write_proteins(
        self, path: str | os.PathLike[str], fasta: str | os.PathLike[str], genetic_code: int | None = None
    ) -> None:
        """Write each CDS's translation as FASTA; gzipped if `path` ends in ``.gz``. A failure leaves the old file.

        A first start codon is M, the last stop codon is left out, any other is ``*``, and a codon with an unknown base
        is X. A first phase that the DNA shows to be wrong is corrected. Each CDS follows its own ``transl_table`` and
        ``transl_except``, and a decoded gene follows its decoder's genetic code and codons.

        Args:
            fasta: the genome. It must contain every CDS.
            genetic_code: the number of an NCBI table, for each CDS that states none; by default 1. It is an error if
                every CDS states a table with other amino acids.
        """
        check_genetic_code(self.table, self._source, genetic_code)
        if len(self) and not self.table.has_sections("cds").any():
            raise ValueError(f"{self._source} has no CDS rows, so there is nothing to translate")
        genome = open_coding_genome(self.table, self._source, Path(fasta))
        is_undecoded_prediction = self.may_be_empty and not any(self.table["decoder_codons"][:1])
        if not is_undecoded_prediction:  # undecoded genes may lack start, stop and splice signals
            check_against_genome(self.table, self._source, genome, lookup_stop_codons(genetic_code or STANDARD_CODE))
        write_proteins(self.table, Path(path), genome, genetic_code)

    def renamed(self, names: Mapping[str, str]) -> Annotation:
        """Return a copy with its sequences renamed by `names`, such as ``{"1": "chr1"}``. Other names are unchanged.

        A key of `names` that matches no sequence gives a warning.
        """
        if not names:
            return self.copy_with()
        known_names = {*self.sequence_names, *self.sequence_lengths}
        if unknown_names := [name for name in names if name not in known_names]:
            examples = ", ".join(map(repr, self.sequence_names[:3]))
            cause = (
                f"{len(unknown_names):,} name(s) to rename, such as {unknown_names[0]!r}, match no sequence of "
                f"{self._source}"
            )
            warnings.warn(
                f"{cause}, whose names begin [{examples}]; the old name comes first", AnnotationWarning, stacklevel=2
            )
        new_names: dict[str, None] = {}
        for name in self.sequence_names:
            if (new_name := names.get(name, name)) in new_names:
                raise ValueError(f"two sequences of {self._source} would be named {new_name!r}")
            new_names[new_name] = None
        lengths = {names.get(name, name): length for name, length in self.sequence_lengths.items()}
        return self.copy_with(table=self.table.rename_sequences(list(new_names)), lengths=lengths)

    def copy_with(
        self, *, table: TranscriptTable | None = None, lengths: Mapping[str, int] | None = None
    ) -> Annotation:
        """Return a copy with `table` and the sequence `lengths` replaced, unless they are None."""
        table = self.table if table is None else table
        lengths = self.sequence_lengths if lengths is None else lengths
        copy = Annotation(self._source, table, self.left_out, lengths, self.may_be_empty)
        copy.is_filtered = self.is_filtered
        return copy

    @property
    def _is_empty_prediction(self) -> bool:
        """Whether this is a prediction with no genes."""
        return self.may_be_empty and not len(self)

    def require_scope(self, scope: str) -> None:
        """Raise a ValueError unless some transcript has sections in `scope`."""
        self._require_sections(scope, Message("pass {evaluation_scope}", evaluation_scope="transcript_exon"))

    def require_labelled_transcripts(self, config: LabelConfig) -> None:
        """Raise a ValueError unless the labels of `config` can represent some transcript."""
        scope = "cds" if config.cds_label is not None else "transcript_exon"
        self._require_sections(scope, Message("give {exon_label}"))

    def _require_sections(self, scope: str, hint: str) -> None:
        """Raise a ValueError unless some transcript has sections in `scope`. `hint` is the advice if none has a CDS."""
        if self._is_empty_prediction and self.sequence_names:  # tracks that are all background
            return
        if not len(self) and self.is_filtered:
            raise ValueError(f"filter() has left no transcript of {self._source}")
        if not len(self):
            raise ValueError(f"{self._source} has no exon or CDS rows with a strand")
        if not self.table.has_sections(scope).any():
            raise make_value_error("{} has no CDS rows; to use its exons, {}", self._source, hint)


def read_annotation(path: str | os.PathLike[str]) -> Annotation:
    """Read a GFF3 or GTF file, plain or gzipped.

    Transcripts that are trans-spliced, have no strand or two, or have no exon or CDS row are left out, with a warning
    that counts them. A pseudogene is a non-coding transcript, whatever CDS rows it has.
    """
    file = read_file(path := Path(path))
    for warning in file.warnings:
        warnings.warn(f"{path}: {warning}", AnnotationWarning, stacklevel=2)
    return Annotation(str(path), file.table, file.left_out, file.lengths, file.is_declared_empty)
