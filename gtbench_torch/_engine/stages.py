"""The state of the pipeline's optional stages: decoding, and the comparison with a reference.

A stage fills its counters itself, outside the program. They are declared like a family's, and so are synced, stored,
resampled and reported in the same way. `Settings` has a field for each stage.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from .counters import Counters, reserve_counter
from .family import Family, Scores
from .levels import LEVELS, Tolerance, compute_level_ratios, compute_level_scores, validate_tolerance
from .ratios import Counts, Ratio
from .tables import Tables

#: The minimum fraction of introns with a splice motif, by the intron count from which it applies. Real genes have 97%
#: or more, and DNA that is wrong on one strand gives about half.
_MIN_MOTIF_FRACTIONS = {20: 0.5, 100: 0.8}


@dataclasses.dataclass(frozen=True)
class DecodingCounts(Family):
    """A decoder's settings, and the counts that show its misuse. It has no scalars."""

    name = "decoder"

    settings: str = "{}"  # `Decoder.settings`, as JSON

    @property
    def options(self) -> dict[str, Any]:
        return json.loads(self.settings)

    def count(self, tables: Tables, counters: Counters) -> None:
        reserve_counter(counters, "motifs", 2)  # the target's introns, and those that have a splice motif in the DNA
        reserve_counter(counters, "bare_joins")  # only stored windows, which were decoded one by one, have any

    def results(self, scores: Scores) -> dict[str, Any]:
        return {self.name: self.options}

    def notes(self, counts: Counts) -> dict[str, str | None]:
        abutting_note = (
            f"The decoded windows do not overlap at {int(counts['bare_joins']):,} of their joins. Each window is "
            "decoded alone, so a gene across such a join can come out illegal. Let the windows overlap, for example by "
            "half."
        )
        return {
            "fragments": None,
            "wrong DNA": self._describe_dna_mismatch(counts),  # reached only by a stored state or report
            "bare joins": abutting_note if counts["bare_joins"] else None,
        }

    def check_dna(self, counts: Counts) -> None:
        """Raise ValueError if `counts` show that the decoder's DNA does not match the target."""
        if cause := self._describe_dna_mismatch(counts):
            raise ValueError(f"{cause} If these genes do have other motifs, name them in the decoder's splice_motifs.")

    def _describe_dna_mismatch(self, counts: Counts) -> str | None:
        """Return a message if too few target introns in `counts` have a splice motif, or else None."""
        intron_count, motif_count = counts["motifs"].tolist()
        if all(
            intron_count < min_count or motif_count >= min_fraction * intron_count
            for min_count, min_fraction in _MIN_MOTIF_FRACTIONS.items()
        ):
            return None
        motifs = " or ".join(self.options["splice_motifs"])
        return (
            f"Only {motif_count:,} of the target's {intron_count:,} introns have a splice motif ({motifs}) in dna, "
            "so the decoder probably read the wrong DNA. Check for a shifted window, the other strand, or an alphabet "
            "other than A, C, G, T as 0 to 3."
        )


@dataclasses.dataclass(frozen=True)
class LevelCounts(Family):
    """The counts of the six levels, from the comparison of the predicted genes with a reference."""

    name = "annotation_levels"
    headline = ("locus_f1", "locus_precision", "locus_recall", "exon_f1", "transcript_f1")

    reference: str = ""  # its fingerprint
    truncated: str = "skip"
    terminal_tolerance: Tolerance = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "terminal_tolerance", validate_tolerance(self.terminal_tolerance))

    def count(self, tables: Tables, counters: Counters) -> None:
        reserve_counter(counters, "levels", len(LEVELS), 4, coarse=False)
        reserve_counter(counters, "unnamed")  # sequences whose id the reference lacks

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        return {
            f"{level}_{rate}": ratio
            for index, level in enumerate(LEVELS)
            for rate, ratio in compute_level_ratios(counts["levels"][..., index, :]).items()
        }

    def results(self, scores: Scores) -> dict[str, Any]:
        return {self.name: compute_level_scores(scores.counts["levels"], scores.zero_division)}

    def notes(self, counts: Counts) -> dict[str, str | None]:
        note = (
            f"{int(counts['unnamed']):,} scored sequence(s) have an id that the reference does not name, so they count "
            "as having no genes. If the names only differ, map them with annotation.renamed()."
        )
        return {"unnamed": note if counts["unnamed"] else None}
