"""List each wrong or missed site, and each missed or false positive gene, from a report's runs."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._engine.coordinates import to_genome_boundaries
from .._engine.family import Columns, is_built_in
from .._engine.genes import GenePairs, Genes
from .._engine.omitted_genes import select_omitted_genes
from .._engine.records import DISCORDANT_SITES, RUNS, SEQUENCES, Records
from .._engine.settings import Settings
from .._engine.tables import SITES, StopCodon, Tables
from .._files import write_atomically
from .._labels import LabelConfig
from .._ops.backends import choose_report_backend
from .._ops.count.columns import Column, Program, where
from .._ops.runs import make_masked_run, shift_run_groups
from .._public import public
from ..data._annotation import Annotation
from .formats import format_bed
from .gene_names import find_nearest_rows, get_gene_ids

#: The sentinel for a missing global position.
_NO_POSITION = -1
#: The kind under which the program also lists the exactly correct genes.
_CORRECT_GENE_KIND = "right_gene"
#: ``start`` and ``end`` bound the wrong bases, and ``gene_start`` and ``gene_end`` the gene that contains them.
_FIELDS = ("true", "predicted", "start", "end", "gene_start", "gene_end")


@public()
class Errors(dict[str, list[Any]]):
    """The columns that ``Report.errors()`` gives, as a dict that can also be written as BED."""

    def __init__(self, columns: Mapping[str, list[Any]]) -> None:
        super().__init__(columns)

    def to_bed(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return BED6 for a genome browser, and write it to ``path`` if that is given."""
        names = [
            kind if gene is None else f"{kind}:{gene}" for kind, gene in zip(self["kind"], self["gene_id"], strict=True)
        ]
        text = format_bed(zip(self["sequence"], self["start"], self["end"], names, self["strand"], strict=True))
        if path is not None:
            write_atomically(Path(path), text.encode())
        return text


def find_errors(settings: Settings, records: Records, reference: Annotation | None) -> Errors:
    """Run a program that lists each error on the runs in `records`, and convert the results to genome coordinates."""
    sequences = records.tables[SEQUENCES]
    truncation_options = (
        getattr(family, "truncated", None) for family in settings.counted if is_built_in(type(family))
    )
    kinds, program = _build_error_program(
        settings.config, settings.infer_introns, settings.stop_codon, next(filter(None, truncation_options), "skip")
    )
    # The sequences are concatenated on the global axis in reading direction, with a separator run after each.
    padded_lengths = sequences["end"] - sequences["start"] + 1
    offsets = np.cumsum(padded_lengths) - padded_lengths
    runs = shift_run_groups(records.tables[RUNS]["packed"], offsets, sequences[RUNS])
    runs = np.insert(runs, np.cumsum(sequences[RUNS]), make_masked_run(offsets + padded_lengths - 1))
    outputs = [np.zeros(0, dtype=np.int64)] * len(program.outputs)
    if len(runs):
        empty_totals = torch.zeros(0, dtype=torch.int64, device="cpu")
        outputs = choose_report_backend(len(runs)).count(program, torch.from_numpy(runs), empty_totals)
    fields_by_kind = [np.stack(outputs[index : index + len(_FIELDS)]) for index in range(0, len(outputs), len(_FIELDS))]
    omitted = dict(_list_omitted_genes(records, offsets))
    kinds = [*kinds, *omitted]
    fields_by_kind = [*fields_by_kind, *omitted.values()]
    kind = np.repeat(np.array(kinds, dtype=object), [fields.shape[1] for fields in fields_by_kind])
    global_positions = np.hstack(fields_by_kind)

    sequence_indices = np.searchsorted(offsets, global_positions[_FIELDS.index("start")], side="right") - 1
    sequence_starts = sequences["start"][sequence_indices]
    sequence_ends = sequences["end"][sequence_indices]
    reverse = sequences["reverse"][sequence_indices] != 0
    genome_positions = to_genome_boundaries(
        global_positions - offsets[sequence_indices], sequence_starts, sequence_ends, reverse
    )
    true, predicted = np.where(global_positions[:2] == _NO_POSITION, np.array(None), genome_positions[:2])
    start, end = np.sort(genome_positions[2:4], axis=0)
    gene_start, gene_end = np.sort(genome_positions[4:], axis=0)

    ids = records.get_sequence_ids()
    index_by_id = {name: index for index, name in enumerate(dict.fromkeys(ids))}
    order = np.lexsort(
        (reverse, end, start, np.array([index_by_id[name] for name in ids], dtype=np.int64)[sequence_indices])
    )
    names = [ids[row] for row in sequence_indices[order].tolist()]
    gene_ids: list[str | None] = [None] * len(order)
    if reference is not None:
        scope = settings.config.evaluation_scope
        rows = find_nearest_rows(reference, scope, records, sequence_indices, gene_start, gene_end)
        gene_ids = get_gene_ids(reference, rows[order])
        # A false positive may overlap another isoform of a correct gene. It is not attributed to that gene.
        correct_genes = {
            (names[row], gene_ids[row]) for row in np.flatnonzero(kind[order] == _CORRECT_GENE_KIND).tolist()
        }
        for row in np.flatnonzero(global_positions[_FIELDS.index("true"), order] == _NO_POSITION).tolist():
            gene_ids[row] = None if (names[row], gene_ids[row]) in correct_genes else gene_ids[row]
    columns = {"kind": kind, "true": true, "predicted": predicted, "start": start, "end": end}
    if DISCORDANT_SITES in records.tables:
        is_site = ~np.isin(kind, ["missed_gene", "invented_gene"])
        for name, track, sites in zip(("true", "predicted"), ("target", "pred"), global_positions[:2], strict=True):
            columns[f"{name}_probability"] = _get_site_probabilities(
                records.tables[DISCORDANT_SITES], track, offsets, np.where(is_site, sites, _NO_POSITION)
            )
    location_columns = {"sequence": names, "strand": np.where(reverse[order], "-", "+").tolist(), "gene_id": gene_ids}
    table = location_columns | {name: column[order].tolist() for name, column in columns.items()}
    is_error = kind[order] != _CORRECT_GENE_KIND
    return Errors({name: list(itertools.compress(column, is_error)) for name, column in table.items()})


def _list_omitted_genes(records: Records, offsets: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each kind with the `_FIELDS` of the genes that the tracks omit. The sequences start at `offsets`."""
    for kind, counter in (("missed_gene", "missed"), ("invented_gene", "invented"), (_CORRECT_GENE_KIND, "correct")):
        genes = select_omitted_genes(records, counter)
        start, end = (genes[side] + offsets[genes["sequence"]] for side in ("start", "end"))
        true, predicted = (np.where(counter == absent, _NO_POSITION, start) for absent in ("invented", "missed"))
        yield kind, np.stack([true, predicted, start, end, start, end])


def _get_site_probabilities(
    discordant_sites: Columns, track: str, offsets: np.ndarray, sites: np.ndarray
) -> np.ndarray:
    """Return the probability of `track` at each global position in `sites`, or None where none is recorded."""
    recorded_positions = np.append(
        offsets[discordant_sites["sequence"]] + discordant_sites["position"], np.iinfo(np.int64).max
    )
    indices = recorded_positions.searchsorted(sites)
    values = np.append(discordant_sites[track].view(np.float64), np.nan)[indices]
    return np.where((recorded_positions[indices] == sites) & ~np.isnan(values), values, np.array(None))


@functools.cache
def _build_error_program(
    config: LabelConfig, infer_introns: bool, stop_codon: StopCodon, truncated: str
) -> tuple[list[str], Program]:
    """Return the error kinds, and a program that outputs the `_FIELDS` of each from the tables that families count."""
    tables = Tables(config, infer_introns, stop_codon)
    genes = GenePairs(tables, truncated)
    kinds = []
    outputs = []
    for kind, flag, fields in (*_list_gene_errors(genes), *_list_site_errors(tables, genes)):
        rows = flag.select().source
        kinds.append(kind)
        outputs += [flag.table.full(field)[rows] for field in fields]
    return kinds, Program([], outputs)


#: A kind's name, the flag of the rows that have such an error, and their `_FIELDS`.
_ErrorKind = tuple[str, Column, tuple[Column | int, ...]]


def _list_gene_errors(genes: GenePairs) -> Iterator[_ErrorKind]:
    """Yield the missed, the exactly correct and the false positive `genes`."""
    true, predicted = ((track_genes.extent_start, track_genes.extent_end) for track_genes in (genes.gt, genes.pred))
    yield "missed_gene", genes.gt_kept & (genes.gt_overlapped == 0), (true[0], _NO_POSITION, *true, *true)
    is_exact = genes.matched & genes.same_introns & ((genes.start_offset | genes.end_offset) == 0)
    yield _CORRECT_GENE_KIND, is_exact[genes.gt_pair], (true[0], true[0], *true, *true)
    is_false_positive = genes.pred_kept & (genes.pred_overlapped == 0)
    yield "invented_gene", is_false_positive, (_NO_POSITION, predicted[0], *predicted, *predicted)


def _list_site_errors(tables: Tables, genes: GenePairs) -> Iterator[_ErrorKind]:
    """Yield the wrong and the missed sites of each kind.

    A false site is paired with a missed one of its kind if they bound two matched exons on the same side.
    """
    position = tables.start
    pairs = tables.overlaps
    for site, (_, next_role) in SITES.items():
        starts_exon = next_role == "exon"
        true = tables.gt.site(site)
        predicted = tables.pred.site(site)
        is_missed = true > predicted
        is_wrong = predicted > true
        # For each pair of sections, the run of each track that starts at the site.
        gt_run, pred_run = (
            (track_sections.runs.first if starts_exon else track_sections.runs.stop)[section]
            for track_sections, section in ((tables.gt.sections, pairs.gt), (tables.pred.sections, pairs.pred))
        )
        is_paired = tables.matched & is_missed[gt_run] & is_wrong[pred_run]
        exonic_run = position.table.index if starts_exon else position.table.index - 1
        # For each run, the run that starts at its paired site in the other track, or -1.
        partner_of_gt = (pairs.of_gt.sum((pred_run + 1) * is_paired) - 1)[tables.gt.sections.at(exonic_run)]
        partner_of_pred = (pairs.of_pred.sum((gt_run + 1) * is_paired) - 1)[tables.pred.sections.at(exonic_run)]

        base_interval = (position, position + 1) if starts_exon else (position - 1, position)
        gt_gene = _get_gene_extent(genes.gt, exonic_run)
        pred_gene = _get_gene_extent(genes.pred, exonic_run)
        partner_position = position[partner_of_gt]
        yield (
            f"wrong_{site}",
            is_missed & (partner_of_gt >= 0),
            (position, partner_position, position.min(partner_position), position.max(partner_position), *gt_gene),
        )
        yield f"missed_{site}", is_missed & (partner_of_gt < 0), (position, _NO_POSITION, *base_interval, *gt_gene)
        in_gt_gene = genes.gt.flag[exonic_run] & genes.gt.is_gene[genes.gt.at(exonic_run)]
        gene = (where(in_gt_gene, *sides) for sides in zip(gt_gene, pred_gene, strict=True))
        yield f"wrong_{site}", is_wrong & (partner_of_pred < 0), (_NO_POSITION, position, *base_interval, *gene)


def _get_gene_extent(genes: Genes, run: Column) -> tuple[Column, Column]:
    """Return the start and end of the gene that contains each `run`."""
    return genes.extent_start[genes.at(run)], genes.extent_end[genes.at(run)]
