"""Annotations and genomes: as files, as transcripts, and as label tracks."""

# Modules:
#
#   _chains, _axis                                 intervals, chains of them, and a global axis for all strands
#   _transcripts, _annotation                      transcripts as columns, and the `Annotation` around them
#   _formats, _gff                                 annotations from and to files; a new format goes here
#   _codons, _cds_repair, _reference_sites         checks and repair of a file's stop codons and phases
#   _predictions, _confidence                      annotations from labels, and their confidences
#   _isoforms                                      the selection of one transcript per position, as roles
#   _label_tracks, _phase_labels, _multilabel      labels from annotations, and from probabilities
#   _multilabel_scores                             class scores for a decoder from independent probabilities
#   _genome, _fasta_file, _fasta_index             DNA from FASTA files
#   _temporary_files                               temporary files that processes share
#   _proteins, _reading_frame                      translations as FASTA files
#   _spliced_intervals, _unique_ids                what the writers of annotations and of proteins share
#   _windows                                       DNA and labels as a data set
#   _names                                         sequences that two files name differently
#   _regions                                       intervals that a user selects

from typing import TYPE_CHECKING

from .._compat.data import resolve_former_export
from .._engine.levels import LevelScores
from ._annotation import Annotation, read_annotation
from ._label_tracks import LabelTracks
from ._multilabel import multilabel_track, segmentnt_track
from ._multilabel_scores import convert_multilabel_scores
from ._transcripts import Transcript
from ._windows import GenomeWindows, Window

__all__ = [
    "Annotation",
    "GenomeWindows",
    "LabelTracks",
    "LevelScores",
    "Transcript",
    "Window",
    "compare_annotations",  # from `__getattr__`, as it is defined in a higher layer
    "convert_multilabel_scores",
    "multilabel_track",
    "read_annotation",
    "segmentnt_track",
]

if not TYPE_CHECKING:  # a type checker would accept any name
    __getattr__ = resolve_former_export
