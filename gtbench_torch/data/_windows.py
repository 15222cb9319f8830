"""`GenomeWindows`: from a FASTA file and an annotation to a data set."""

from __future__ import annotations

import bisect
import itertools
import operator
import os
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .._compat.data import migrate_window_attributes
from .._engine.shapes import MAX_LENGTH
from .._errors import check_choice, make_value_error, validate_integer
from .._labels import LabelConfig, Role, check_config, get_role_ids
from .._ops.viterbi.types import UNKNOWN_BASE
from .._public import public
from ..decode._genetic_codes import STANDARD_CODE, lookup_stop_codons
from ._annotation import Annotation, read_annotation
from ._axis import flag_contained_rows
from ._cds_repair import drop_isoforms_with_inner_stops, repair_with_genome
from ._chains import Interval, IntervalArrays, expand_to_both_strands
from ._codons import mark_incomplete_ends
from ._genome import Genome, encode_letters, reverse_complement
from ._label_tracks import LabelTracks
from ._names import check_known_names, match_similar_names, parse_sequence_names
from ._reference_sites import check_against_genome, drop_masked_transcripts
from ._regions import Regions, read_regions
from ._transcripts import TranscriptTable


class Window(TypedDict):
    """An item of `GenomeWindows`. Its keys are keywords of ``Stitched.update``."""

    dna: Tensor
    target: NotRequired[Tensor]
    mask: Tensor
    ids: str
    starts: int
    flipped: bool
    n_windows: int
    window_index: int
    window_group: int
    genetic_code: int


@public()
class GenomeWindows(Dataset[Window]):
    """Windows of DNA with their fine labels, each read 5′→3′. Those of the minus strand are reverse-complemented.

    An item has ``dna`` (uint8: A, C, G, T or U as 0 to 3, anything else 4), ``target`` (int64), ``mask`` (False in
    the padding at the row's end), ``ids`` (the sequence), ``starts`` (the coordinate of the row's first position),
    ``flipped`` (the minus strand), ``n_windows`` (how many the sequence has on that strand), ``window_index`` (which of
    those it is), ``window_group`` (0, unless ``regions`` leave out a part of the sequence) and ``genetic_code``.

    Args:
        fasta: read in place if plain and evenly wrapped. Any other, as a gzipped one, needs space in ``TMPDIR``.
        annotation: a GFF3 or GTF file, an `Annotation`, or None for DNA alone. Where the DNA shows that a CDS lacks
            its stop codon, has a wrong first phase or is incomplete, the targets are corrected. One that does not fit
            the DNA is an error.
        length: of each window.
        stride: from one window's start to the next; by default half the length.
        sequences: their names, in order; by default all in the file.
        regions: a BED file, or zero-based, half-open ``(name, start, end)``. Windows stay inside these.
        strands: ``"+"`` alone for labels that hold both strands in one track.
        one_hot: give ``dna`` as float32 ``[length, 6]``: A, C, G, T, unknown, and lower case (a repeat).
        genetic_code: the number of the NCBI table that gives the stop codons; by default the ``transl_table`` that
            all CDS in use state, or else 1. The items carry it to `Stitched`.
    """

    def __init__(
        self,
        fasta: str | os.PathLike[str],
        annotation: Annotation | str | os.PathLike[str] | None,
        label_config: LabelConfig,
        *,
        length: int,
        stride: int | None = None,
        sequences: Sequence[str] | None = None,
        regions: Regions | None = None,
        strands: Literal["+-", "+", "-"] = "+-",
        one_hot: bool = False,
        genetic_code: int | None = None,
    ) -> None:
        check_config(label_config)
        self._genetic_code = STANDARD_CODE if genetic_code is None else validate_integer("genetic_code", genetic_code)
        stop_codons = lookup_stop_codons(self._genetic_code)
        self._length = validate_integer("length", length)
        self._stride = max(self._length // 2, 1) if stride is None else validate_integer("stride", stride)
        if not 1 <= self._stride <= self._length <= MAX_LENGTH:
            raise ValueError(f"windows need 1 <= stride <= length <= {MAX_LENGTH:,}, not {stride=} and {length=}")
        check_choice("strands", strands, ("+-", "+", "-"))
        self._both_in_one = label_config.reverse_strand is not None
        if self._both_in_one and strands != "+":
            raise ValueError("these labels hold both strands in one track, so a row is both; pass strands='+'")
        self._strands = strands
        self._one_hot = one_hot
        self._background = get_role_ids(label_config, Role.NONCODING)[0]

        requested_names = None if sequences is None else parse_sequence_names(sequences)
        region_intervals = None if regions is None else read_regions(regions)
        self._genome = genome = Genome(fasta, _intersect_sequence_names(requested_names, region_intervals))
        check_known_names(requested_names or (), genome.names, str(fasta))
        check_known_names(region_intervals or (), genome.names, str(fasta), "regions")
        self._names = [name for name in requested_names or genome.names if name in genome.lengths]
        if not self._names and region_intervals:
            raise make_value_error("{regions} has no region on any of the {sequences}")
        #: By sequence, if `regions` is given: the regions' starts, ends and first window indices on a strand.
        self._regions = (
            {name: self._index_regions(name, *region_intervals[name]) for name in self._names}
            if region_intervals
            else {}
        )

        self._tracks = None
        #: The offset of each sequence in its tracks, if it is not 0.
        self._origins: dict[str, int] = {}
        if annotation is not None:
            annotation = annotation if isinstance(annotation, Annotation) else read_annotation(annotation)
            _check_sequence_names(annotation, genome)
            _check_transcript_ends(annotation, genome)
            annotation.require_labelled_transcripts(label_config)
            selected = annotation.copy_with(table=annotation.table.select_sequences(self._names))
            stated_codes = np.unique(selected.table["genetic_code"][selected.table.has_sections("cds")])
            if genetic_code is None and len(stated_codes) == 1 and stated_codes[0]:
                stop_codons = lookup_stop_codons(code := int(stated_codes[0]))
                self._genetic_code = code
            covered = selected.table
            if region_intervals:
                scored = expand_to_both_strands({name: region_intervals[name] for name in self._names})
                covered = covered.take(flag_contained_rows(scored, covered, "transcript_exon"))
            check_against_genome(covered, annotation.source, genome, stop_codons)
            table = mark_incomplete_ends(repair_with_genome(selected, genome, stop_codons).table, genome, stop_codons)
            has_cds = label_config.cds_label is not None
            table = drop_masked_transcripts(table, "cds" if has_cds else "transcript_exon", genome)
            if has_cds:
                table = drop_isoforms_with_inner_stops(table, genome, stop_codons)
            table, self._origins = _unroll_circular_sequences(table, genome)
            self._tracks = LabelTracks(table, label_config, fine=True)
        window_counts = (
            self._regions[name][2][-1] if self._regions else self._count_windows(genome.lengths[name])
            for name in self._names
        )
        #: The index of each sequence's first window, and then the total window count.
        self._firsts = [0, *itertools.accumulate(count * len(strands) for count in window_counts)]

    def _count_windows(self, region_length: int) -> int:
        """Return the number of windows that cover a region of `region_length` bases."""
        return region_length and max(-((self._length - region_length) // self._stride), 0) + 1

    def _index_regions(self, name: str, starts: np.ndarray, ends: np.ndarray) -> tuple[list[int], list[int], list[int]]:
        """Return the entry of `_regions` for sequence `name`: `starts`, `ends`, and cumulative window counts from 0."""
        if ends[-1] > (sequence_length := self._genome.lengths[name]):
            cause = f"reaches base {ends[-1]:,} of {name!r}, past its end at {sequence_length:,} in {self._genome.path}"
            raise make_value_error("{regions} {}", cause)
        counts = map(self._count_windows, (ends - starts).tolist())
        return starts.tolist(), ends.tolist(), [0, *itertools.accumulate(counts)]

    def _locate_window(self, name: str, window_index: int) -> Interval:
        """Return the interval of the window `window_index` of one strand of sequence `name`."""
        starts, ends, window_offsets = self._regions.get(name) or ([0], [self._genome.lengths[name]], [0])
        region = bisect.bisect(window_offsets, window_index) - 1
        start = starts[region] + (window_index - window_offsets[region]) * self._stride
        return start, min(start + self._length, ends[region])

    def _get_group(self, name: str) -> int:
        """Return 0 if the windows of sequence `name` cover all of it, and else 1 more than their first coordinate."""
        if not self._regions:
            return 0
        starts, ends, _ = self._regions[name]
        return 0 if ends[0] - starts[0] == self._genome.lengths[name] else starts[0] + 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_genome": self._genome.to_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"_genetic_code": STANDARD_CODE} | migrate_window_attributes(state)
        vars(self).update(state, _genome=Genome.from_state(state["_genome"]))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Window:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"there are {len(self):,} windows, so none has the index {index:,}")
        index %= len(self)
        sequence_index = bisect.bisect(self._firsts, index) - 1
        window_count = (self._firsts[sequence_index + 1] - self._firsts[sequence_index]) // len(self._strands)
        strand_index, window_index = divmod(index - self._firsts[sequence_index], window_count)
        name = self._names[sequence_index]
        flipped = self._strands[strand_index] == "-"
        start, end = self._locate_window(name, window_index)
        base_count = end - start
        direction = -1 if flipped else 1

        letters = self._genome.read_letters(name, start, end)
        dna: np.ndarray = np.full(self._length, UNKNOWN_BASE, dtype=np.uint8)
        dna[:base_count] = reverse_complement(encode_letters(letters)) if flipped else encode_letters(letters)
        if self._one_hot:
            dna = np.eye(UNKNOWN_BASE + 2, dtype=np.float32)[dna]
            dna[:base_count, -1] = np.frombuffer(letters, np.uint8)[::direction] >= ord("a")
        mask = np.zeros(self._length, dtype=bool)
        mask[:base_count] = True
        item = Window(
            dna=torch.from_numpy(dna),
            mask=torch.from_numpy(mask),
            ids=name,
            starts=end - 1 if flipped else start,
            flipped=flipped,
            n_windows=window_count,
            window_index=window_index,
            window_group=self._get_group(name),
            genetic_code=self._genetic_code,
        )
        if self._tracks is not None:
            strand: Literal["+", "-"] | None = None if self._both_in_one else "-" if flipped else "+"
            target = np.full(self._length, self._background, dtype=np.int64)
            origin = self._origins.get(name, 0)
            target[:base_count] = self._tracks.labels(name, origin + start, origin + end, strand).numpy()[::direction]
            item["target"] = torch.from_numpy(target)
        return item


def _intersect_sequence_names(
    sequences: list[str] | None, regions: dict[str, IntervalArrays] | None
) -> set[str] | None:
    """Return the sequence names common to `sequences` and `regions`. None, as argument or result, means all."""
    name_sets = [set(names) for names in (sequences, regions) if names is not None]
    return set.intersection(*name_sets) if name_sets else None


def _unroll_circular_sequences(table: TranscriptTable, genome: Genome) -> tuple[TranscriptTable, dict[str, int]]:
    """Return `table` with three consecutive copies of each circular sequence that has a gene across its origin.

    Also return the start of the middle copy by sequence name. In that copy such a gene has both of its parts, each with
    the same neighbours as on the circular sequence.
    """
    lengths = np.array([genome.lengths[name] for name in table.sequence_names], dtype=np.int64)
    circular_indices = np.unique(table["sequence"][table.get_extents()[1] > lengths[table["sequence"]]])
    if not len(circular_indices):
        return table, {}
    circular_rows = table.take(np.isin(table["sequence"], circular_indices))
    periods = lengths[circular_rows["sequence"]]
    copies = [circular_rows.shift_rows(shifts) for shifts in (periods, 2 * periods)]
    origins = {table.sequence_names[index]: int(lengths[index]) for index in circular_indices}
    return TranscriptTable.concatenate_tables([table, *copies]).sort_by_sequence(), origins


def _check_sequence_names(annotation: Annotation, genome: Genome) -> None:
    """Raise a ValueError if `annotation` and `genome` spell sequence names differently, which would drop genes."""
    annotation_names = annotation.sequence_names
    genome_names = genome.names
    common_names = set(annotation_names) & set(genome_names)
    transcript_counts = annotation.table.count_by_sequence()
    missing_names = [name for name in annotation_names if transcript_counts[name] and name not in common_names]
    unannotated_names = [name for name, length in genome.lengths.items() if length and name not in common_names]
    unmatched_count = sum(transcript_counts[name] for name in missing_names)
    suggestions = match_similar_names(missing_names, unannotated_names)
    if annotation_names and not common_names:
        examples = dict(itertools.islice((suggestions or {annotation_names[0]: genome_names[0]}).items(), 5))
        raise ValueError(
            f"{annotation.source} and {genome.path} have no sequence name in common; if they are of one assembly, map "
            f"the names, say with annotation.renamed({examples})"
        )
    if suggestions or (missing_names and unannotated_names and 10 * unmatched_count >= len(annotation)):
        examples = dict(itertools.islice((suggestions or {missing_names[0]: unannotated_names[0]}).items(), 5))
        name, other = next(iter(examples.items()))
        raise ValueError(
            f"{annotation.source} and {genome.path} seem to name some sequences differently: {unmatched_count:,} of "
            f"{len(annotation):,} transcripts are on names that the FASTA file lacks, such as {name!r}, while no row "
            f"is on {other!r}. Map the names, say with annotation.renamed({examples}); or, if those are other "
            "sequences, drop them with "
            "annotation.filter(lambda transcript: transcript.sequence in names_in_the_fasta_file)"
        )


def _check_transcript_ends(annotation: Annotation, genome: Genome) -> None:
    """Raise a ValueError if a transcript ends past its sequence in `genome`; if circular, past twice its length."""
    table = annotation.table
    is_circular = table.compute_max_by_sequence(table["on_circle"].astype(np.int64))
    for name, max_end in table.compute_max_by_sequence(table.get_extents()[1]).items():
        if max_end > genome.lengths.get(name, max_end) * (1 + is_circular[name]):
            raise ValueError(
                f"{annotation.source} reaches base {max_end:,} of {name!r}, past its end at {genome.lengths[name]:,} "
                f"in {genome.path}; they are of different assemblies"
                + ("" if is_circular[name] else ", or the sequence is circular and its row lacks Is_circular=true")
            )
