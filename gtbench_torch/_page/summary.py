"""The keys, tables and notes that both the page and the terminal show for several methods."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .._engine.levels import LEVEL_KEYS, LEVELS
from .._errors import Message, Option
from .._report import Report
from .._report.comparability import ReportNames, check_comparable, find_family, find_track_conflict
from .._report.headline import select_headline_keys
from .._report.report import BACKGROUND_DEPENDENT_KEYS
from .._report.score_table import Score, compute_table_scores, list_report_pairs, table

LEVELS_HEADING = "precision / recall / F1 [95% interval]"


class LevelCell(NamedTuple):
    """One method's result at one level, as text."""

    #: ``precision / recall / F1``.
    rates: str
    #: The interval of F1 in brackets, or "" if it has none.
    interval: str


@dataclasses.dataclass(frozen=True)
class Summary:
    """The reports of several methods, to be shown side by side."""

    reports: dict[str, Report]
    #: Converts a `Message` to text. The command line's spells its options as flags.
    format_message: Callable[[str], str] = str
    #: Footnotes on the input files, which no report stores.
    input_footnotes: Sequence[str] = ()

    @property
    def has_levels(self) -> bool:
        """Whether all reports were scored against a reference."""
        return all(report.layout.settings.levels is not None for report in self.reports.values())

    @functools.cached_property
    def incomparable_keys(self) -> set[str]:
        """The keys that `table` rejects for reports that are otherwise comparable."""
        return {key for pair in list_report_pairs(self.reports, None) for key in _find_incomparable_keys(*pair)}

    def select_all_keys(self) -> list[str]:
        """Return the keys that any of the reports has."""
        return list(dict.fromkeys(key for report in self._sort_by_key_count() for key in report.ratios))

    def select_main_keys(self) -> list[str]:
        """Return the headline keys. They include levels only if all reports have them."""
        available_keys = [key for key in self.select_all_keys() if self.has_levels or key not in LEVEL_KEYS]
        return select_headline_keys([report.layout for report in self._sort_by_key_count()], available_keys)

    def _sort_by_key_count(self) -> list[Report]:
        """Return the reports in descending order of their key counts, so that the first determines the key order."""
        return sorted(self.reports.values(), key=lambda report: -len(report.ratios))

    def format_level_cells(self) -> dict[str, list[LevelCell]]:
        """Return each method's cell for each level, locus first. The result is empty unless `has_levels`."""
        if not self.has_levels:
            return {}
        scores_by_method = [compute_table_scores(report, LEVEL_KEYS) for report in self.reports.values()]
        return {
            level: [_format_level_cell(scores[3 * index : 3 * index + 3]) for scores in scores_by_method]
            for index, level in reversed(list(enumerate(LEVELS)))
        }

    def format_footnotes(self, shown_keys: Sequence[str]) -> list[str]:
        """Return `input_footnotes`, and footnotes on omitted scores and on incomparable ones among `shown_keys`."""
        footnotes = list(self.input_footnotes)
        for report in self.reports.values():
            if report.unknown_length_sequence is not None:
                message = Message(
                    "Scores that count background are left out where a length is not known, as of {!r}. "
                    "They need a {} that holds every gene, or {}.",
                    report.unknown_length_sequence,
                    Option("genome", wording="genome="),
                    Option("sequences", wording="sequences="),
                )
                footnotes.append(self.format_message(message))
        if keys := [key for key in shown_keys if key in self.incomparable_keys]:
            footnotes.append(
                "Not comparable between the methods, as their labels, options or sequences give them different "
                f"meanings: {', '.join(keys)}."
            )
        return list(dict.fromkeys(footnotes))

    def group_methods_by_note(self) -> dict[str, list[str]]:
        """Return a mapping from the text of each note to the names of the methods that have it."""
        methods: dict[str, list[str]] = {}
        for name, report in self.reports.items():
            for note in report.note_messages:
                methods.setdefault(self.format_message(note), []).append(name)
        return methods


def check_comparability(reports: dict[str, Report]) -> None:
    """Raise the `ValueError` of ``table(reports)`` if there are several `reports` that are not comparable."""
    if len(reports) > 1:
        table(reports)


def _find_incomparable_keys(a: Report, b: Report, names: ReportNames) -> list[str]:
    """Return the keys of both `a` and `b` that `check_comparable` rejects, or none if it rejects the whole pair."""

    def is_comparable(keys: Collection[str]) -> bool:
        try:
            check_comparable(a, b, keys, names)
        except ValueError:
            return False
        return True

    shared_keys = [key for key in a.ratios if key in b.ratios]
    if is_comparable(shared_keys) or not is_comparable([key for key in shared_keys if key in LEVEL_KEYS]):
        return []
    # Each check reads the whole truth, so keys that must have the same result are checked together.
    key_groups = defaultdict(list)
    for key in shared_keys:
        key_groups[find_family(a, key), key in BACKGROUND_DEPENDENT_KEYS, find_track_conflict(a, b, key)].append(key)
    return [key for keys in key_groups.values() if not is_comparable(keys) for key in keys]


def _format_level_cell(scores: list[Score]) -> LevelCell:
    """Format `scores`, which are the precision, the recall and the F1 of one level."""
    rates = " / ".join("n/a" if score.value is None else f"{score.value:.3f}" for score in scores)
    f1 = scores[-1]
    return LevelCell(rates, "" if f1.low is None else f"[{f1.low:.3f}, {f1.high:.3f}]")
