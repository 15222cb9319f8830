"""Small edge-case batches with the dtypes of a real batch, so that they run the same compiled kernels."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..runs import get_target_code
from .types import UNKNOWN, Batch, Codebook

_ROW_COUNT = 2
_LENGTH = 2064  # past the edge of any tile, and a multiple of every vector's width
_GENE_COUNT = 8
_NOISE = slice(2030, 2056)
_MASKED_RANGES = ((0, slice(0, 3)), (0, slice(1020, 1024)), (1, slice(511, 512)), (1, slice(2059, None)))


def make_probe_batches(template: Batch) -> Iterator[Batch]:
    """Yield a batch like `template` for each memory layout that kernels distinguish; none if no label is valid."""
    rng = np.random.default_rng(0)
    _, target_codes, pred_codes = template.codebook.table[:, 0]
    target_ids = _get_valid_ids(template.target, target_codes)
    pred_ids = _get_valid_ids(template.preds, pred_codes)
    if not len(target_ids) or not len(pred_ids):
        return
    target, preds = _make_label_tracks(rng, target_ids, template.codebook)
    preds = np.where(np.isin(preds, pred_ids), preds, pred_ids[0])
    scored = np.ones(target.shape, dtype=bool)
    for masked_range in _MASKED_RANGES:
        scored[masked_range] = False
    if template.preds.dim() == 3:
        preds = _make_probe_scores(rng, preds, template.preds.shape[2])
    # If both the mask and the target can exclude a position, row 0 uses the target and row 1 the mask.
    ignored = ~scored if template.mask is None else ~scored & (np.arange(_ROW_COUNT) == 0)[:, None]
    if template.target.dim() == 3:
        target = (target[..., None] == np.arange(template.target.shape[2])) & ~ignored[..., None]
        scored |= ignored
    elif template.ignore_index is not None and abs(template.ignore_index) < 2**63:
        target[ignored] = template.ignore_index
        scored |= ignored

    def convert_like(values: np.ndarray, tensor: Tensor) -> Tensor:
        return torch.from_numpy(values).to(tensor.dtype).to(tensor.device)

    inputs = [convert_like(preds, template.preds), convert_like(target, template.target)]
    if template.mask is not None:
        inputs.append(convert_like(scored, template.mask))
    reverse = None if template.reverse is None else convert_like(np.arange(_ROW_COUNT) % 2, template.reverse)
    layouts = [inputs, [tensor[:, 1:] for tensor in inputs]]
    if template.preds.dim() == 3 or template.target.dim() == 3:
        layouts.append([tensor.mT.contiguous().mT if tensor.dim() == 3 else tensor for tensor in inputs])
    for layout in layouts:
        yield Batch(layout[0], layout[1], None if template.mask is None else layout[2], reverse, template.codebook)


def _get_valid_ids(tensor: Tensor, codes: np.ndarray) -> np.ndarray:
    """Return the label ids that have a role in `codes` and that `tensor` can represent."""
    ids = torch.from_numpy(np.flatnonzero(codes != UNKNOWN))
    is_representable = ids < tensor.shape[2] if tensor.dim() == 3 else ids.to(tensor.dtype).double() == ids
    return ids[is_representable].numpy()


def _make_label_tracks(rng: np.random.Generator, ids: np.ndarray, codebook: Codebook) -> tuple[np.ndarray, np.ndarray]:
    """Return a target of genes with labels from `ids`, and predictions that are in turn exact, shifted, split and
    missed.
    """
    roles = get_target_code(codebook.table[1][:, ids])
    target = np.full((_ROW_COUNT, _LENGTH), ids[roles.max(axis=0).argmin()])  # the background has the lowest code
    preds = target.copy()
    for row, gene in np.ndindex(_ROW_COUNT, _GENE_COUNT):
        strand_roles = roles[rng.integers(len(roles))]
        gene_roles = np.unique(strand_roles)[1:] if np.ptp(strand_roles) else strand_roles[:1]
        pair = np.sort(rng.choice(gene_roles, 2, replace=len(gene_roles) < 2))  # exons have lower codes than introns
        exon, intron = (rng.choice(ids[strand_roles == role]) for role in pair)
        labels = np.repeat([exon, intron, exon, intron, exon], rng.integers(3, 40, size=5))
        start = gene * _LENGTH // _GENE_COUNT
        target[row, start : start + len(labels)] = labels
        if gene % 4 != 3:
            start += (gene % 4 == 1) * (1 + row)
            preds[row, start : start + len(labels)] = labels
        if gene % 4 == 2:
            preds[row, start + 1] = intron
    # Staggered segments, each of which overlaps two of the other track, and then noise.
    steps = np.arange(34) // 2 % 4 > 0
    target[1, 1008:1040], preds[1, 1008:1040] = (np.where(part, exon, preds[1, -1]) for part in (steps[2:], steps[:-2]))
    for track in (target, preds):
        track[0, _NOISE] = rng.choice(ids, _NOISE.stop - _NOISE.start)
    return target, preds


def _make_probe_scores(rng: np.random.Generator, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return scores of either sign for `class_count` classes whose argmax is `labels`. Some later channels tie."""
    margins = np.array([0, 0.5, 3, np.inf], dtype=np.float32)
    score_gaps = margins[rng.integers(4, size=(*labels.shape, class_count), dtype=np.uint8)]
    score_gaps += np.arange(class_count) < labels[..., None]
    np.put_along_axis(score_gaps, labels[..., None], 0, axis=2)
    return rng.integers(-2, 3, size=(*labels.shape, 1)).astype(np.float32) - score_gaps
