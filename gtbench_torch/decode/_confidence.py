"""The confidence of decoded genes: the geometric mean of the model's probabilities at the bases next to their sites."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._labels import (
    EXONIC_ROLES,
    LabelConfig,
    Role,
    build_codes_by_id,
    get_role_code,
    get_roles,
    get_scope_roles,
    resolve_reference_scope,
)
from .._ops.devices import copy_from_host
from .._ops.viterbi.segments import FRACTION_BITS, get_exponentials
from .._ops.viterbi.torch_scores import quantize_scores
from .._ops.viterbi.types import SCALE


def compute_nll(gaps: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return negative log-probabilities, from quantized `gaps` and the softmax's fixed-point `denominators`."""
    return gaps / SCALE + np.log(denominators / 2**FRACTION_BITS)


def index_genes(config: LabelConfig, roles: np.ndarray, is_first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each run of `roles` whether it lies in a gene, and an index that only that gene's runs share.

    `is_first` marks each sequence's first run. A background run has the index of the gene after it.
    """
    is_in_gene = roles != get_role_code(config, Role.NONCODING)
    return is_in_gene, np.cumsum(~is_in_gene | is_first)


def compute_gene_confidences(
    config: LabelConfig, roles: np.ndarray, is_first: np.ndarray, first_nll: np.ndarray, last_nll: np.ndarray
) -> np.ndarray:
    """Return the confidence of the gene of each run of `roles`: NaN for background, and for a gene without an exon.

    The sites are those of the scope that `config` has against a reference, so that a threshold that was tuned against
    one selects the same genes without it. A gene that is truncated to a UTR takes the sites of its exons.

    Args:
        is_first: marks each sequence's first run.
        first_nll, last_nll: the negative log-probability of the decoded id at each run's first and last base.
    """
    is_in_gene, genes = index_genes(config, roles, is_first)
    is_last = np.roll(is_first, -1)
    start_nll = first_nll + np.where(is_first, 0, np.roll(last_nll, 1))
    end_nll = last_nll + np.where(is_last, 0, np.roll(first_nll, -1))

    def compute_mean_nll(section_roles: Sequence[Role]) -> np.ndarray:
        is_in_section = np.array([False, *(role in section_roles for role in get_roles(config))])[roles]
        is_start = is_in_section & (is_first | ~np.roll(is_in_section, 1))
        is_end = is_in_section & (is_last | ~np.roll(is_in_section, -1))
        base_counts = np.bincount(genes, is_start * (2 - is_first) + is_end * (2 - is_last))
        # Two sums, so that the rounding does not depend on where a piece's end divides a run.
        nlls = np.bincount(genes, is_start * start_nll) + np.bincount(genes, is_end * end_nll)
        return nlls / np.where(base_counts, base_counts, np.nan)

    mean_nll = compute_mean_nll(get_scope_roles(resolve_reference_scope(config)))
    mean_nll = np.where(np.isnan(mean_nll), compute_mean_nll(EXONIC_ROLES), mean_nll)
    return np.where(is_in_gene, np.exp(-mean_nll)[genes], np.nan)


def find_unconfident_genes(
    config: LabelConfig, track: int, min_confidence: float, logits: Tensor, mask: Tensor | None, labels: Tensor
) -> Tensor:
    """Return a mask ``[B, L]`` of the genes in `labels` whose confidence is below `min_confidence`. It synchronizes.

    Args:
        track: 1 if `labels` have the ids of ``reverse_strand``, and else 0.
        logits: ``[B, L, C]``, from which `labels` were decoded.
        mask: true where a position was decoded, or None for all.
    """
    codes_by_id = build_codes_by_id(config)
    codes = torch.tensor([codes_by_id.get(label, (0, 0))[track] for label in range(max(codes_by_id) + 1)], device="cpu")
    # Code 0 ends a sequence. Error codes get it too, so that they stay in `labels`.
    is_decoded = labels >= 0 if mask is None else (labels >= 0) & (mask != 0)
    roles = copy_from_host(codes.to(torch.uint8), labels.device)[labels.clamp(min=0)] * is_decoded
    is_run_start = torch.ones_like(is_decoded)
    is_run_start[:, 1:] = roles[:, 1:] != roles[:, :-1]
    firsts = is_run_start.flatten().nonzero()[:, 0]
    stops = torch.cat([firsts[1:], firsts.new_full((1,), labels.numel())])

    positions = torch.stack([firsts, stops - 1])
    rows = positions // labels.shape[1]
    columns = positions % labels.shape[1]
    gaps = -quantize_scores(logits[rows, columns].float()).long()
    ids = labels[rows, columns].clamp(0, logits.shape[2] - 1)
    denominators = get_exponentials(labels.device)[gaps].sum(2)
    nlls = compute_nll(gaps.gather(2, ids[..., None])[..., 0].cpu().numpy(), denominators.cpu().numpy())

    run_roles = roles.flatten()[firsts].cpu().numpy()
    is_kept = run_roles != 0
    is_first = (columns[0] == 0).cpu().numpy() | ~np.roll(is_kept, 1)
    is_unconfident = np.zeros_like(is_kept)
    confidences = compute_gene_confidences(config, run_roles[is_kept], is_first[is_kept], *nlls[:, is_kept])
    is_unconfident[is_kept] = confidences < min_confidence
    flags = copy_from_host(torch.from_numpy(is_unconfident), labels.device)
    return flags.repeat_interleave(stops - firsts, output_size=labels.numel()).view(labels.shape)
