"""Transcript-level matching: exon and intron chains, and match classes."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ..._errors import LABEL_CONFIG, check_choice, make_value_error
from ..counters import ONE, Counters, compute_fixed_point_ratio
from ..family import Columns, Details, Family, Scores
from ..genes import TRUNCATED, GenePairs
from ..ratios import Counts, Distribution, Hits, Ratio
from ..tables import Tables
from ..transcripts import CLASSES, ELIGIBLE_CLASSES, Transcripts
from . import notes, splice_sites

_SINGLE = 0
_MULTI = 1
_EXACT, _SUBSET, _SUPERSET = map(CLASSES.index, ("exact", "missing_segments", "extra_segments"))


@dataclasses.dataclass(frozen=True)
class CoherenceFamily(Family):
    name = "STRUCTURAL_COHERENCE"
    headline = (
        "intron_chain_match_rate",
        "exon_chain_match_rate",
        "transcript_missed_rate",
        "exon_recall_per_transcript",
    )

    intron_chain: bool = True
    unit: str = "sequence"
    truncated: str = "skip"

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, ("sequence", "gene"))
        check_choice("truncated", self.truncated, TRUNCATED)
        check_choice("intron_chain", self.intron_chain, (True, False))
        object.__setattr__(self, "intron_chain", bool(self.intron_chain))

    def count(self, tables: Tables, counters: Counters) -> None:
        if self.intron_chain and self.config.intron_label is None:
            raise make_value_error(
                "the intron chain needs an {intron_label} in {}; add one, or pass {intron_chain}",
                LABEL_CONFIG,
                intron_chain=False,
            )
        genes = GenePairs(tables, self.truncated) if self.unit == "gene" else None
        transcripts = Transcripts(tables, genes)
        present = transcripts.present
        shared = transcripts.shared
        gt = transcripts.gt.size
        pred = transcripts.pred.size
        multi = present & (gt > 1)
        counters.add("classes", present, (multi + 0, 2), (transcripts.match_class, len(CLASSES)))
        if self.intron_chain:
            subset, superset = (transcripts.shared_introns + 1 == size for size in (pred, gt))
            counters.add("intron_chains", multi & (pred > 1), (subset + 0, 2), (superset + 0, 2))
        counters.add("recall", compute_fixed_point_ratio(shared, gt))
        counters.add("precision", compute_fixed_point_ratio(shared, pred))
        counters.add("false_exons", (pred - shared) * present)
        counters.add_distribution("delta", present, pred - gt)
        same_introns = transcripts.eligible & (transcripts.shared_introns + 1 == gt)
        notes.count_gene_ends(counters, same_introns & (transcripts.start_offset == 0), transcripts.end_offset)
        if genes is not None:
            counters.add("truncated", genes.gt_truncated)
        elif self.config.intron_label is not None:  # without introns, every gap would look like a gene's end
            notes.count_multi_gene_sequences(tables, counters, transcripts.gt)
        if splice_sites.has_splice_labels(self.config):
            splice_sites.count_junctions(tables, counters)
        self._record_transcripts(tables, counters, transcripts)

    def _record_transcripts(self, tables: Tables, counters: Counters, transcripts: Transcripts) -> None:
        """Record one row for each of `transcripts`, and one for each exon pair with a shifted boundary."""
        present = transcripts.present
        sections = tables.gt.sections
        counters.record(
            "transcripts",
            present,
            start=counters.in_sequence(sections.start[transcripts.gt.first]),
            end=counters.in_sequence(sections.end[transcripts.gt.last]),
            match_class=transcripts.match_class,
            gt=transcripts.gt.size,
            pred=transcripts.pred.size,
            shared=transcripts.shared,
        )

        pairs = tables.overlaps
        (first, last) = transcripts.terminal
        # Like every record, a shift knows its sequence; this says which of that sequence's transcripts.
        rank = transcripts.earlier_in_sequence.sum(present)
        counters.record(
            "shifts",
            transcripts.counterparts > pairs.equal,
            transcript=rank[transcripts.of_pair],
            start=pairs.start_offset,
            end=pairs.end_offset,
            first=first,
            last=last,
        )

    def tiers(self, counts: Counts) -> dict[str, Hits]:
        """Return the hits of each kind of exon and intron chain: equal to the true one, a subset, or a superset."""

        def chain(name: str, equal: Any, subset_only: Any, superset_only: Any, total: Any) -> dict[str, Hits]:
            hit_counts = {name: equal, f"{name}_subset": equal + subset_only, f"{name}_superset": equal + superset_only}
            return {tier: Hits.among(hits, total, total) for tier, hits in hit_counts.items()}

        def exon_chain(name: str, classes: Any) -> dict[str, Hits]:
            return chain(name, classes[..., _EXACT], classes[..., _SUBSET], classes[..., _SUPERSET], classes.sum(-1))

        single = counts["classes"][..., _SINGLE, :]
        multi = counts["classes"][..., _MULTI, :]
        tiers = exon_chain("exon_chain", single + multi) | exon_chain("exon_chain_multi", multi)
        tiers["exon_chain_single"] = Hits.among(single[..., _EXACT], single.sum(-1), single.sum(-1))
        if self.intron_chain:
            introns = counts["intron_chains"]
            tiers |= chain("intron_chain", introns[..., 1, 1], introns[..., 1, 0], introns[..., 0, 1], multi.sum(-1))
        return tiers

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        classes = counts["classes"].sum(-2)
        delta = Distribution(counts, "delta")
        transcripts = delta.count
        return {
            **{f"{tier}_match_rate": Ratio(hits.tp, hits.tp + hits.fn) for tier, hits in self.tiers(counts).items()},
            **{
                f"transcript_{name}_rate": Ratio(classes[..., index], transcripts, index == _EXACT)
                for index, name in enumerate(CLASSES)
            },
            "exon_recall_per_transcript": Ratio(counts["recall"] / ONE, transcripts),
            "exon_precision_per_transcript": Ratio(counts["precision"] / ONE, transcripts),
            "false_exon_count_per_transcript": Ratio(counts["false_exons"], transcripts, False),
            "segment_count_delta_mean": delta.mean(higher_is_better=None),
            "segment_count_delta_std": delta.std_of_whole_numbers(),
            "boundary_shift_eligible_rate": Ratio(classes[..., :ELIGIBLE_CLASSES].sum(-1), transcripts),
            **(splice_sites.compute_scalars(counts) if splice_sites.has_splice_labels(self.config) else {}),
        }

    def results(self, scores: Scores) -> dict[str, Any]:
        results: dict[str, Any] = {
            tier: {**values, "match_rate": values["recall"]}
            for tier, values in scores.tier_results(macro=False).items()
        }
        results["transcript_match_distribution"] = dict(
            zip(CLASSES, scores.counts["classes"].sum(0).tolist(), strict=True)
        )
        deltas = None
        if scores.details is not None:
            transcripts = scores.details.lists["transcripts"]
            deltas = transcripts["pred"] - transcripts["gt"]
            results |= {name: values.tolist() for name, values in _compute_transcript_columns(scores.details).items()}
            results["boundary_shift_offsets"] = _list_boundary_offsets(scores.details.lists["shifts"])
        results["segment_count_delta"] = Distribution(scores.counts, "delta").summary(scores.zero_division, deltas)
        if splice_sites.has_splice_labels(self.config):
            results["splice_site_results"] = splice_sites.build_results(scores)
        return {self.name: results}

    def sequence_columns(self, details: Details) -> Columns:
        if self.unit == "gene":
            return {}
        transcripts = details.lists["transcripts"]
        classes = np.full(len(details.rows), None, dtype=object)
        classes[transcripts["sequence"]] = np.array(CLASSES, dtype=object)[transcripts["match_class"]]
        return {"transcript_match_class": classes}

    def gene_columns(self, details: Details) -> Columns:
        if self.unit != "gene":
            return {}
        transcripts = details.lists["transcripts"]
        coordinates = {name: transcripts[name] for name in ("sequence", "start", "end")}
        return {**coordinates, "exon_count": transcripts["gt"], **_compute_transcript_columns(details)}

    def notes(self, counts: Counts) -> dict[str, str | None]:
        transcripts = int(counts["classes"].sum())
        return {
            "stop codon": notes.describe_stop_codon_mismatch(counts),
            "several genes": notes.describe_multi_gene_sequences(counts, transcripts)
            if "several_genes" in counts
            else None,
            "truncation": notes.describe_truncation(int(counts.get("truncated", 0)), transcripts),
            "junctions": splice_sites.describe_strand_mismatch(counts)
            if splice_sites.has_splice_labels(self.config)
            else None,
        }

    def warning(self, counts: Counts) -> str | None:
        return (
            splice_sites.describe_malformed_junctions(counts) if splice_sites.has_splice_labels(self.config) else None
        )


def _compute_transcript_columns(details: Details) -> Columns:
    """Return the per-transcript result columns from the lists in `details`."""
    transcripts = details.lists["transcripts"]
    shifts = details.lists["shifts"]
    transcript_index = np.searchsorted(transcripts["sequence"], shifts["sequence"]) + shifts["transcript"]
    shift_count, shift_total = np.zeros((2, len(transcripts["gt"])), dtype=np.int64)
    for side in ("start", "end"):
        np.add.at(shift_count, transcript_index, shifts[side] != 0)
        np.add.at(shift_total, transcript_index, abs(shifts[side]))
    return {
        "transcript_match_class": np.array(CLASSES, dtype=object)[transcripts["match_class"]],
        "exon_recall_per_transcript": transcripts["shared"] / transcripts["gt"],
        "exon_precision_per_transcript": transcripts["shared"] / np.maximum(transcripts["pred"], 1),
        "false_exon_count_per_transcript": transcripts["pred"] - transcripts["shared"],
        "boundary_shift_count": shift_count,
        "boundary_shift_total": shift_total,
    }


def _list_boundary_offsets(shifts: Columns) -> list[dict[str, Any]]:
    """Return each nonzero boundary offset in `shifts`, marked as terminal or internal."""
    offsets = np.stack([shifts["start"], shifts["end"]], axis=1).ravel()
    terminal = np.stack([shifts["first"], shifts["last"]], axis=1).ravel()[offsets != 0]
    return [
        {"offset": offset, "position": "terminal" if outer else "internal"}
        for offset, outer in zip(offsets[offsets != 0].tolist(), terminal.tolist(), strict=True)
    ]
