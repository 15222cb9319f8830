"""`Tuning`: the search for the decoder that gets the best genes out of kept scores."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ..._labels import Role
from ..._public import public
from ..._report import Report
from ...decode import Decoder
from .cross_validation import ThresholdScores, cross_validate, is_scored_by_curve, score_thresholds

#: Decodes the kept scores once, and returns a function from a ``min_confidence`` to the report with it.
Decode = Callable[[Decoder], Callable[[float], Report]]

MAX_DECODING_COUNT = 30
_BACKGROUND = Role.NONCODING.name
#: For each searched option: the offsets from the initial value that are tried first, and the first step after those.
_SEARCH_STEPS = {
    "bias": ((-1.0, -0.25, 0.25, 1.0, 3.0), 0.25),
    "gene_penalty": ((10.0, 30.0, 90.0), 10.0),
    "intron_penalty": ((-3.0, 3.0, 10.0), 2.0),
}
#: The thresholds that are searched, where one count gives all and where each takes a count of its own.
_CURVE_THRESHOLDS = np.arange(10_000) / 10_000
_COUNTED_THRESHOLDS = np.arange(10) / 10


@public()
@dataclasses.dataclass(frozen=True)
class Tuning:
    """What ``Stitched.tune`` found: the best ``decoder``, and its ``value`` of the scalar ``key``.

    ``value`` is too good, as the same data chose the decoder. For ``cross_validated_value`` the genome is divided into
    ten blocks, and each is scored with the trial that is best on the other nine. Expect about that on new data.

    ``trials`` has columns for ``pandas.DataFrame``: each setting that was tried, and its ``value``.
    """

    decoder: Decoder
    key: str
    value: float
    trials: dict[str, list[Any]] = dataclasses.field(repr=False)
    cross_validated_value: float = math.nan


class _Trial(NamedTuple):
    """One row of ``Tuning.trials``."""

    setting: dict[str, Any]
    value: float


def expand_grid(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Return every combination of the values in `grid`. The last option varies fastest."""
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError("tune takes a dict with a list of values for each option, as in {'gene_penalty': [0, 20, 60]}")
    values = {}
    for name, candidates in grid.items():
        candidates = candidates.tolist() if hasattr(candidates, "tolist") else candidates
        values[name] = (
            list(candidates) if isinstance(candidates, Iterable) and not isinstance(candidates, str | Mapping) else []
        )
        if not values[name]:
            raise ValueError(f"tune needs a list of values for {name!r}, not {candidates!r}")
    return [dict(zip(values, combination, strict=True)) for combination in itertools.product(*values.values())]


class DecoderSearch:
    """Searches the options of `decoder` for the best scalar `key`. On a tie, the earlier trial is chosen."""

    def __init__(
        self, decoder: Decoder, key: str, higher_is_better: bool, decode: Decode, shows_progress: bool
    ) -> None:
        self._decoder = decoder
        self._key = key
        self._sign = 1 if higher_is_better else -1
        self._decode = decode
        self._shows_progress = shows_progress
        #: One entry for each decoding.
        self._scores: list[ThresholdScores] = []

    def search_grid(self, settings: list[dict[str, Any]]) -> Tuning:
        """Try each of `settings`. Those that differ only in ``min_confidence`` share a decoding."""
        decoders = [self._decoder.replace_options(**setting) for setting in settings]  # an invalid one raises early
        indices_by_decoding: dict[str, list[int]] = {}
        for index, decoder in enumerate(decoders):
            decoding = repr(decoder.replace_options(min_confidence=0.0)), decoder.backend_name
            indices_by_decoding.setdefault(str(decoding), []).append(index)
        values = np.empty(len(settings))
        with self._make_progress_bar(len(indices_by_decoding)) as progress_bar:
            for indices in indices_by_decoding.values():
                thresholds = np.array([decoders[index].rules.min_confidence for index in indices])
                values[indices] = self._score_decoder(decoders[indices[0]], thresholds).values
                progress_bar.update()
        return self._make_tuning(list(map(_Trial, settings, values.tolist())))

    def search_defaults(self) -> Tuning:
        """Search the background's bias and both penalties, with the best ``min_confidence`` for each decoding.

        One coarse sweep of each option finds its scale. A pattern search then steps along each, in ever smaller steps.
        """
        rules = self._decoder.rules
        best = {"bias": dict(rules.bias).get(_BACKGROUND, 0.0), "gene_penalty": rules.gene_penalty}
        if self._decoder.label_config.intron_label is not None:
            best["intron_penalty"] = rules.intron_penalty
        trials: dict[tuple[float, ...], _Trial] = {}

        def try_offsets(option: str, offsets: Iterable[float]) -> bool:
            """Try each of `offsets` from the best value of `option`, and return whether one has become the best."""
            initial_value = best[option]
            for offset in offsets:
                point = best | {option: initial_value + offset}
                if (*point.values(),) not in trials and len(trials) < MAX_DECODING_COUNT:
                    trials[*point.values(),] = trial = self._try_point(point)
                    progress_bar.update()
                    if self._find_best_index([trials[*best.values(),], trial]):
                        best.update(point)
            return best[option] != initial_value

        with self._make_progress_bar(MAX_DECODING_COUNT) as progress_bar:
            try_offsets("bias", [0.0])
            for option in best:
                try_offsets(option, _SEARCH_STEPS[option][0])
            scale = 1.0
            while len(trials) < MAX_DECODING_COUNT:
                steps = {option: scale * _SEARCH_STEPS[option][1] for option in best}
                has_moved = [try_offsets(name, [step]) or try_offsets(name, [-step]) for name, step in steps.items()]
                scale *= 1 if any(has_moved) else 0.5
        return self._make_tuning(list(trials.values()))

    def _try_point(self, point: dict[str, float]) -> _Trial:
        """Decode with the penalties and the background's bias in `point`, and return the best threshold's trial."""
        setting: dict[str, Any] = point | {"bias": dict(self._decoder.rules.bias) | {_BACKGROUND: point["bias"]}}
        scores = self._score_decoder(self._decoder.replace_options(**setting), None)
        index = int(self._to_objective(scores.values).argmax())
        return _Trial(setting | {"min_confidence": float(scores.thresholds[index])}, float(scores.values[index]))

    def _score_decoder(self, decoder: Decoder, thresholds: np.ndarray | None) -> ThresholdScores:
        """Decode once with `decoder`, and score each of `thresholds`. None stands for the default ones."""
        make_report = self._decode(decoder)
        if thresholds is None:
            default_thresholds = _CURVE_THRESHOLDS if is_scored_by_curve(self._key) else _COUNTED_THRESHOLDS
            thresholds = np.union1d(default_thresholds, self._decoder.rules.min_confidence)
        self._scores.append(score_thresholds(make_report, self._key, thresholds))
        return self._scores[-1]

    def _to_objective(self, values: Any) -> np.ndarray:
        """Return `values` so that higher is better, and NaN is worst: a decoder without genes has no precision."""
        return np.where(np.isnan(values), -np.inf, self._sign * np.asarray(values))

    def _find_best_index(self, trials: list[_Trial]) -> int:
        return int(self._to_objective([trial.value for trial in trials]).argmax())

    def _make_progress_bar(self, total: int) -> tqdm[Any]:
        return tqdm(desc=f"Tuning for {self._key}", total=total, unit="decoding", disable=not self._shows_progress)

    def _make_tuning(self, trials: list[_Trial]) -> Tuning:
        """Return the best of `trials`, with the cross-validated value of all decodings."""
        setting, value = trials[self._find_best_index(trials)]
        if math.isnan(value):
            raise ValueError(f"{self._key} is undefined with each of these settings, as its denominator is empty")
        columns = {name: [trial.setting[name] for trial in trials] for name in setting}
        columns["value"] = [trial.value for trial in trials]
        held_out_value = cross_validate(self._scores, self._to_objective)
        return Tuning(self._decoder.replace_options(**setting), self._key, value, columns, held_out_value)
