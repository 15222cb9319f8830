"""Sample the batches of a decoder, to detect inputs that contradict each other."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._consistency.sampling import IS_REVERSED, TRACK, SamplingSchedule, sample_sites
from .._consistency.scores import check_site_samples
from ..decode import Decoder
from ._pipeline import CheckedBatch

#: A metric that is never reset keeps the samples of this many batches.
_MAX_BATCH_COUNT = 256


class RowSampler:
    """Samples batches whose rows have no coordinates. The `samples` stay on their device, and are not stored."""

    def __init__(self) -> None:
        self._schedule = SamplingSchedule()
        self.samples: deque[Tensor] = deque(maxlen=_MAX_BATCH_COUNT)

    def sample_if_due(self, decoder: Decoder | None, batch: CheckedBatch) -> list[Tensor]:
        """Return the samples of `batch`, if it has a `decoder` and is due. The caller adds them to `samples`."""
        scores = batch.inputs.preds
        if decoder is None or not scores.numel() or (scores.is_cuda and torch.cuda.is_current_stream_capturing()):
            return []
        return (
            [sample_batch(decoder, batch)] if self._schedule.is_due([None], scores.shape[0] * scores.shape[1]) else []
        )


def check_row_samples(decoder: Decoder | None, batches: Sequence[np.ndarray]) -> None:
    """Raise if the samples of `batches` show that the scores, the target, the DNA and `decoder` do not agree."""
    if decoder is not None and batches:
        samples = np.concatenate(batches)
        check_site_samples(decoder, samples, [None] * len(samples), samples[:, IS_REVERSED] ^ samples[:, TRACK])


def copy_to_host(batches: Iterable[Tensor]) -> list[np.ndarray]:
    """Return the samples of `batches` as arrays."""
    return [samples.cpu().numpy() for samples in batches]


def sample_batch(decoder: Decoder, batch: CheckedBatch, has_target: bool = True) -> Tensor:
    """Return `sample_sites` of a `batch` of scores. Without `has_target`, its target is a placeholder."""
    scores, target, mask = batch.inputs
    are_probabilities = decoder.settings["probabilities"]
    labels = target if has_target else None
    return sample_sites(decoder.label_config, scores, are_probabilities, batch.bases, labels, mask, batch.reverse)
