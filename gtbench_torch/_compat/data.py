"""Pickles of annotations, label tracks, windows, and a report's reference.

They also name ``data._annotation.Annotation`` and ``data._windows.GenomeWindows``, which are still there. If one of
those files moves, its path belongs in `FORMER_MODULES`.
"""

from __future__ import annotations

import pkgutil
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_ANNOTATION = "gtbench_torch:Annotation"
_TRANSCRIPT = "gtbench_torch:Transcript"
_TRANSCRIPT_TABLE = "gtbench_torch.data._annotation:TranscriptTable"
_LABEL_TRACKS = "gtbench_torch.data:LabelTracks"
#: For an `Annotation`, the tables that it may have had in release b3eaaee, the most likely first. See `annotations`.
LEGACY_TABLES: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class _FormerLane(NamedTuple):
    """The runs of one label track."""

    edges: Any
    labels: Any


class _FormerGenome:
    """The FASTA file of some windows. Unpickling sets its attributes."""

    path: Any
    names: list[str]
    lengths: dict[str, int]


class _FormerReferenceGenes:
    """The true genes that a report knew by name. They were pickled as a call of `from_rows`."""

    @staticmethod
    def from_rows(rows: Iterable[Sequence[Any]], _scope: str) -> Any:
        transcript = pkgutil.resolve_name(_TRANSCRIPT)
        transcripts = [
            transcript(gene_id, strand, exons, cds, name, sequence)
            for sequence, strand, gene_id, name, exons, cds in rows
        ]
        return pkgutil.resolve_name(_ANNOTATION).from_transcripts("the reference", transcripts)


def migrate_annotation_attributes(annotation: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Convert `state`, the pickled attributes of `annotation`, to the current format."""
    state = dict(state)
    if replaced_rows := state.pop("_former", None):  # release 8c47423 stored them beside the current rows
        table_class = pkgutil.resolve_name(_TRANSCRIPT_TABLE)
        shared_rows = table_class.from_state(state["_table"]).take(~state["_table"]["columns"]["is_amended"])
        LEGACY_TABLES[annotation] = [
            table_class.concatenate_tables([shared_rows, table_class.from_state(replaced_rows)])
        ]
    if "_table" in state:
        return state
    by_sequence = state.pop("_transcripts")
    transcripts = [
        transcript
        if transcript.sequence
        else transcript._replace(sequence=name, id=transcript.gene_id)  # commit 618d89f kept neither
        for name, sequence_transcripts in by_sequence.items()
        for transcript in sequence_transcripts
    ]
    rebuilt = pkgutil.resolve_name(_ANNOTATION).from_transcripts(state["_source"], transcripts, by_sequence)
    is_partial = rebuilt.table.is_partial  # the pickle does not record which end
    table = rebuilt.table.replace_columns(cut_at_start=is_partial, cut_at_end=is_partial).restrict_cuts_to_cds()
    return rebuilt.copy_with(table=table).__getstate__() | state


def migrate_track_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Convert `state`, the pickled attributes of `LabelTracks`, to the current format."""
    if "_runs" in state:
        return state
    removed_attributes = "_lanes", "_strands", "_background", "_ids", "_utr_labels"
    return {name: value for name, value in state.items() if name not in removed_attributes} | {"_runs": state["_lanes"]}


def migrate_window_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Convert `state`, the pickled attributes of `GenomeWindows`, to the current format."""
    state = {"_regions": {}, "_origins": {}} | state  # earlier releases had complete, linear sequences
    if not isinstance(genome := state["_genome"], _FormerGenome):
        return state
    # The pickle has no checksums, so only a change of the lengths reveals a different file.
    defaults: dict[str, Any] = {"checksums": {}, "version": "", "index": None, "handover": None}
    return state | {"_genome": {"path": str(genome.path), "names": genome.names, "lengths": genome.lengths} | defaults}


def resolve_former_export(name: str) -> Any:
    """Return the attribute `name` that ``gtbench_torch.data`` exported in earlier releases."""
    if name != "compare_annotations":
        raise AttributeError(f"module 'gtbench_torch.data' has no attribute {name!r}")
    return pkgutil.resolve_name(f"gtbench_torch:{name}")


FORMER_MODULES: dict[str, dict[str, Any]] = {
    # Of commit 618d89f.
    "_annotation.annotation": {"Annotation": _ANNOTATION},
    "_annotation.intervals": {"Transcript": _TRANSCRIPT},
    "_annotation.tracks": {"LabelTracks": _LABEL_TRACKS, "Lane": _FormerLane},
    # Of commit b3eaaee.
    "_report.reference": {"ReferenceGenes": _FormerReferenceGenes},
    "data._fasta": {"Genome": _FormerGenome},
    "data._intervals": {"Transcript": _TRANSCRIPT},
    "data._reference": {"Reference": "gtbench_torch._matching.reference:Reference"},
    "data._tracks": {"LabelTracks": _LABEL_TRACKS, "Lane": _FormerLane},
}
