"""`Epoch`: from the records of all ranks, with no scores left to decode, to counts and predicted genes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._engine.arrays import TrackRuns, take_rows
from ..._engine.coordinates import Rows, mirror_intervals, split_runs_by_sequence
from ..._engine.records import RUNS, SEQUENCES, Records
from ..._engine.stitching import JoinedWindows, generate_stitched_rows, generate_stitched_runs, join_windows
from ..._labels import Role, get_role_code
from ..._limits import LIMITS
from ..._matching.reference import Reference
from ..._matching.stage import (
    DecodedRegions,
    add_host_counts,
    extract_predicted_genes,
    get_decoded_sequences,
    replace_true_track,
)
from ..._ops.runs import (
    get_pred_code,
    get_run_start,
    get_target_code,
    is_masked_run,
    is_scored,
    make_masked_run,
    make_pair_code,
    merge_track_runs,
    pack_run,
    shift_runs,
)
from ...data._transcripts import TranscriptTable
from ...decode._pieces import DecodedSequence, assemble_sequences
from .._pipeline import Pipeline
from .between_genes import split_between_genes
from .decoding import collect_pieces
from .genetic_code import apply_genetic_code, get_stop_codons
from .records import Record, ReferenceBases, SiteSamples, Truth, WindowRuns, select_records
from .reference_bases import collect_site_bases
from .validation import check_repeated_labels, check_sampled_sites
from .window_index import WindowIndex


class Epoch:
    """The results that `records` and the `state` on the CPU stand for.

    Attributes:
        pipeline: the given one, with the windows' genetic code, and the stop codons that its reference lacks.
    """

    def __init__(self, pipeline: Pipeline, state: Tensor, records: Sequence[Record]) -> None:
        self._records = records
        self._windows = select_records(records, WindowRuns)
        self.index = WindowIndex(self._windows)
        self._state = state.clone()
        reference = pipeline.reference
        pipeline = apply_genetic_code(pipeline, self.index.windows)
        self._stop_codons = get_stop_codons(pipeline, self.index.windows)
        input_decoder = pipeline.input_decoder or pipeline.decoder
        self._splice_motifs = () if input_decoder is None else input_decoder.settings["splice_motifs"]
        #: The reference as it was given, and the DNA at its sites.
        self._sampled: tuple[Reference, np.ndarray] | None = None
        if reference is not None and (sampled := select_records(records, ReferenceBases)):
            self._sampled = reference, (site_bases := collect_site_bases(reference, sampled))
            if input_decoder is not None:
                counts = reference.sites.count_splice_motifs(site_bases, self._splice_motifs)
                pipeline.add(self._state, None, torch.tensor(counts, device="cpu"))
            rows = reference.sites.find_missing_stop_codons(site_bases, self._stop_codons)
            pipeline = dataclasses.replace(pipeline, reference=reference.add_stop_codons(rows))
        self.pipeline = pipeline

    def validate(self, is_complete: bool) -> None:
        """Raise if the windows would give wrong results. Unless the epoch `is_complete`, more are to come."""
        pipeline = self.pipeline
        if pipeline.decoder is None:
            check_repeated_labels(self.index, self._windows)
        if pipeline.reference is not None:
            self._check_names(is_complete)
            self._check_strands()
        # The DNA comes last, as those mistakes make it look wrong too.
        if (decoder := pipeline.input_decoder or pipeline.decoder) is not None:
            check_sampled_sites(decoder, select_records(self._records, SiteSamples))
        if self._sampled is not None:
            (reference, site_bases) = self._sampled
            source = self._sampled[0].annotation.source
            reference.sites.check_signals(site_bases, source, self._stop_codons, self._splice_motifs)
            if (
                pipeline.decoder is not None
                and pipeline.input_decoder is None
                and reference.config.cds_label is not None
            ):
                reference.sites.check_genetic_code(site_bases, source, self._stop_codons)
        pipeline.check_dna(self._state)

    def count_masked_genes(self) -> int:
        """Return the number of the reference's scored genes that lie on unknown bases."""
        return 0 if self._sampled is None else self._sampled[0].sites.count_masked_genes(self._sampled[1])

    def count(self, device: torch.device) -> tuple[Tensor, list[Records]]:
        """Count on `device`. Return the totals on the CPU, and records with any details and confidences."""
        pipeline = self.pipeline
        truth = self.index.windows.truth
        layout = pipeline.layout
        settings = pipeline.settings
        reference = pipeline.reference
        if (truth == Truth.NONE).any():
            raise ValueError(
                "windows came without a target, so there are predictions() but no scores; for those, pass target= or "
                "make Stitched with a reference. trainer.predict ignores both"
            )
        spans, decoded = self._stitching_input
        totals = pipeline.empty_state(device)
        parts = []
        run_count = sum(len(part.tables[RUNS]["packed"]) for part in spans)
        is_short = run_count <= LIMITS.max_single_pass_run_count
        if settings.details or settings.has_confidence or (reference is not None and is_short):
            sites = decoded if settings.has_confidence else None
            for runs, rows in generate_stitched_rows(spans, pipeline.validates_input):
                if reference is None:
                    counts, part = pipeline.count(totals, runs, rows)
                else:
                    counts, part = pipeline.count_against_reference(totals, runs, rows, decoded=sites)
                pipeline.add(totals, counts)
                parts += [] if part is None else [part]
        else:  # no sequence need be whole in memory
            chunks = (
                _compare_in_parts(pipeline, totals, spans)
                if reference
                else generate_stitched_runs(spans, pipeline.validates_input)
            )
            pipeline.add(totals, pipeline.count_chunks(totals, chunks))
        totals = totals.cpu()
        if settings.decoding is not None:
            counters = layout.counters(totals, settings.decoding)
            counters["motifs"].copy_(layout.counters(self._state, settings.decoding)["motifs"])
        return totals, parts

    def predict_transcripts(self) -> Iterator[TranscriptTable]:
        """Yield the predicted genes, for a few whole sequences at a time."""
        spans, decoded = self._stitching_input
        for runs, rows in generate_stitched_rows(spans, self.pipeline.validates_input):
            genes = extract_predicted_genes(self.pipeline.settings, runs, rows)
            yield genes.to_table(get_decoded_sequences(genes, decoded))

    @functools.cached_property
    def _stitching_input(self) -> tuple[list[Records], DecodedRegions]:
        """The spans to count, in which each decoded sequence is one window; and what the decoder knows of those."""
        pipeline = self.pipeline
        windows = self._windows
        has_target = self.index.windows.truth == Truth.TARGET
        is_target_replaced = self._is_target_replaced
        if has_target.any() and ((is_target_replaced and pipeline.decoder) or not has_target.all()):
            targets = [_select_targets(record).to_spans() for record in windows]
            for _ in join_windows(
                targets, pipeline.validates_input, split_strands=True
            ):  # which raises if they disagree
                pass
            if is_target_replaced or (self.index.windows.truth == Truth.NONE).any():
                windows = [_erase_target(record, self._background) for record in windows]

        spans = [record.to_spans() for record in windows if not record.windows.class_count.any()]
        scored = [record for record in windows if record.windows.class_count.any()]
        if not scored:
            return spans, {}
        sequences = self._assemble_sequences(WindowIndex(scored) if spans else self.index)
        decoded: DecodedRegions = {}
        for joined in join_windows(
            [record.to_spans() for record in scored], pipeline.validates_input, split_strands=False
        ):
            rows = joined.rows
            names = [rows.ids[row] for row in rows.row.tolist()]
            keys = list(zip(names, (rows.reverse != 0).tolist(), rows.start.tolist(), strict=True))
            row_sequences = [
                sequences[*key, bool(flag)] for key, flag in zip(keys, joined.is_row_reversed, strict=True)
            ]
            for (name, is_minus, start), sequence in zip(keys, row_sequences, strict=True):
                decoded[str(name), is_minus, start] = sequence
            spans.append(_add_predictions(joined, row_sequences))
        return spans, decoded

    @property
    def _is_target_replaced(self) -> bool:
        return self.pipeline.reference is not None

    @property
    def _background(self) -> int:
        return get_role_code(self.pipeline.settings.config, Role.NONCODING)

    def _assemble_sequences(self, index: WindowIndex) -> dict[tuple[object, ...], DecodedSequence]:
        """Return each covered region's sequence by its id, its direction, its start, and its rows' direction."""
        assert self.pipeline.decoder is not None
        sequences: dict[tuple[object, ...], DecodedSequence] = {}
        for track in range(self.pipeline.layout.codebook.strand_count):
            starts, ends = (side[:: -1 if track else 1] for side in index.covered_regions)
            strands, genome_starts, _ = index.to_genome(starts, ends)
            pieces, _ = collect_pieces(index, self._records, track)
            assembled = assemble_sequences(self.pipeline.decoder, pieces, *mirror_intervals(starts, ends, track))
            for strand, start, sequence in zip(strands.tolist(), genome_starts.tolist(), assembled, strict=True):
                sequences[index.ids[strand >> 1], bool(strand & 1 ^ track), start, bool(strand & 1)] = sequence
        return sequences

    def _check_names(self, is_complete: bool) -> None:
        """Raise if the ids of the windows do not match the sequence names of the reference."""
        reference = self.pipeline.reference
        windows = self.index.windows
        assert reference is not None
        # Windows with no truth may be of another genome.
        sequence_indices = np.flatnonzero(np.bincount(windows.sequence[windows.truth != Truth.NONE]))
        scored = {str(self.index.ids[sequence_index]) for sequence_index in sequence_indices.tolist()}
        with_genes = set()
        for record in self._windows if not scored <= reference.names else ():
            if not reference.names.issuperset(map(str, record.ids)):
                sequence = record.windows.sequence[record.segments.window].repeat(record.segments.run_count)
                in_gene = get_target_code(record.runs) > self._background
                with_genes |= {str(record.ids[sequence_index]) for sequence_index in np.unique(sequence[in_gene])}
        reference.check_names(scored, with_genes, is_complete)

    def _check_strands(self) -> None:
        """Raise for minus windows that lost their flag. They show only in that their id has no minus row."""
        reference = self.pipeline.reference
        windows = self.index.windows
        segments = self.index.segments
        assert reference is not None
        if self.pipeline.layout.codebook.strand_count > 1:
            return
        segments = take_rows(segments, windows.truth[segments.window] != Truth.NONE)
        sequence = windows.sequence[segments.window]
        is_suspect = (windows.has_strand[segments.window] == 0) & ~np.isin(sequence, sequence[segments.is_reverse != 0])
        order = np.flatnonzero(is_suspect)[np.argsort(sequence[is_suspect], kind="stable")]
        for rows in np.split(order, np.flatnonzero(np.diff(sequence[order], prepend=-1)))[1:]:
            name = str(self.index.ids[sequence[rows[0]]])
            if missed := reference.count_on_minus(name, segments.start[rows], segments.end[rows]):
                raise ValueError(
                    f"windows of {name!r} came with no strand, but the reference has {missed:,} minus-strand "
                    "transcript(s) there; pass each row's flipped= or reverse=, or flipped=False to score the plus "
                    "strand alone"
                )


def create_epoch(pipeline: Pipeline, state: Tensor, records: Sequence[Record]) -> Epoch:
    """Return the epoch of `state` and `records`, of the class that `pipeline` selects."""
    return (pipeline.epoch_class or Epoch)(pipeline, state, records)


def _select_targets(record: WindowRuns) -> WindowRuns:
    """Return `record` with only the segments of windows that came with a target."""
    is_kept = record.windows.truth[record.segments.window] == Truth.TARGET
    if is_kept.all():
        return record
    runs = record.runs[is_kept.repeat(record.segments.run_count)]
    return dataclasses.replace(record, segments=take_rows(record.segments, is_kept), runs=runs)


def _erase_target(record: WindowRuns, background: int) -> WindowRuns:
    """Return `record` with the role `background` for its target."""
    if not record.windows.class_count.any():
        return dataclasses.replace(
            record, runs=pack_run(get_run_start(record.runs), make_pair_code(background, get_pred_code(record.runs)))
        )
    segments = record.segments._replace(run_count=np.ones_like(record.segments.run_count))
    return dataclasses.replace(
        record, segments=segments, runs=segments.run_count * make_pair_code(background, background)
    )


def _add_predictions(joined: JoinedWindows, sequences: list[DecodedSequence]) -> Records:
    """Return the `joined` target and the decoded `sequences` as spans, with each sequence as one window."""
    rows: Rows = joined.rows
    target = joined.runs[is_scored(joined.runs)]
    separator_runs = joined.runs[is_masked_run(joined.runs)]
    offsets = rows.axis_start.tolist()
    starts = np.concatenate([sequence.starts + offset for sequence, offset in zip(sequences, offsets, strict=True)])
    codes = np.concatenate([sequence.codes for sequence in sequences])
    spans = split_runs_by_sequence(
        merge_track_runs(
            TrackRuns(get_run_start(target), get_target_code(target)), TrackRuns(starts, codes), separator_runs
        ),
        rows,
    )
    spans.tables[SEQUENCES] |= {
        "row_reversed": joined.is_row_reversed,
        "window_start": rows.start,
        "window_end": rows.end,
    }
    return spans


def _compare_in_parts(pipeline: Pipeline, totals: Tensor, spans: list[Records]) -> Iterator[np.ndarray]:
    """Yield the runs with their true track, like `generate_stitched_runs`. Add each part's levels to `totals`."""
    reference = pipeline.reference
    assert reference is not None
    offset = 0
    for runs, rows, is_continued in split_between_genes(pipeline, spans):
        runs, _, predicted = replace_true_track(pipeline.settings, reference, runs, rows)
        add_host_counts(pipeline.layout, reference, predicted, counts := torch.zeros_like(totals), None, is_continued)
        pipeline.add(totals, counts)
        if offset and not is_continued:
            yield np.array([make_masked_run(offset)], dtype=np.int64)
        yield shift_runs(runs[:-1], offset)  # without the last separator, as the next part may continue this sequence
        offset += get_run_start(int(runs[-1]))
    if offset:
        yield np.array([make_masked_run(offset)], dtype=np.int64)
