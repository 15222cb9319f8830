"""The offset of each counter in the state, and the program that updates them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._labels import build_codes_by_id
from .._ops.count.columns import Column, Program, add_to_totals
from .._ops.encode.types import Codebook
from .confidence_curve import CONFIDENCE_KEYS
from .counters import OUT_OF_RANGE, Counters
from .family import Family, is_built_in
from .ratios import Counts, Hits, Ratio
from .settings import Settings
from .tables import Tables

#: The first slots of a state. The families' counters follow.
VERSION_SLOT, ERROR_CODE_SLOT, SEQUENCES_SLOT = range(3)
STATE_VERSION = 3
#: In the first counter of a family that a loaded state lacked. No sum of later batches brings it near a real count.
NOT_COUNTED = -(1 << 62)


class FamilySlots:
    """Where one family's counters lie in a flat vector."""

    def __init__(self, first: int, shapes: dict[str, tuple[int, ...]]) -> None:
        self.first = self.stop = first
        self.shapes = shapes
        self.offsets: dict[str, int] = {}
        for name, shape in shapes.items():
            self.offsets[name] = self.stop - first
            self.stop += math.prod(shape)

    def select_slots(self, flat: Any) -> Any:
        """Return the family's slice of the last axis of `flat`."""
        return flat[..., self.first : self.stop]

    def unpack(self, values: Any) -> Counts:
        """Return views, by counter name, of `values`: the family's slice of an array or a tensor."""
        counts = {}
        for name, shape in self.shapes.items():
            offset = self.offsets[name]
            if shape:
                counts[name] = values[..., offset : offset + math.prod(shape)].reshape(*values.shape[:-1], *shape)
            else:
                counts[name] = values[offset] if values.ndim == 1 else values[..., offset]
        return counts


class StateLayout:
    """The offset of every counter in the state, and the program that adds to them.

    With ``details`` the program writes past the state's end: a row of ``width`` counters for each sequence.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        #: The stages too.
        self.families = settings.counted
        tables = Tables(settings.config, settings.infer_introns, settings.stop_codon)
        declared = {family.name: Counters(tables, guarded=not is_built_in(type(family))) for family in self.families}
        self.totals: dict[str, FamilySlots] = {}
        self.per_sequence: dict[str, FamilySlots] = {}
        self.size = SEQUENCES_SLOT + 1
        self.width = 0
        for family in self.families:
            family.count(tables, declared[family.name])
            if not (counter_items := declared[family.name].counters.items()):
                raise ValueError(f"{family.name} counts nothing; its count() must call counters.add")
            self.totals[family.name] = FamilySlots(self.size, {name: counter.shape for name, counter in counter_items})
            self.per_sequence[family.name] = FamilySlots(
                self.width, {name: c.sequence_shape for name, c in counter_items}
            )
            self.size = self.totals[family.name].stop
            self.width = self.per_sequence[family.name].stop

        additions = [add_to_totals(SEQUENCES_SLOT, tables.sequences.opens)]
        outputs: list[Column] = []
        #: The program's outputs are, for each list, its flag and then these columns.
        self.lists: dict[str, list[str]] = {}
        for name, counters in declared.items():
            additions += self._build_additions(name, counters, tables)
            for list_name, (keep, columns) in counters.lists.items() if settings.details else ():
                self.lists[f"{name}.{list_name}"] = list(columns)
                outputs += [keep, *columns.values()]
        if settings.details and not outputs:
            outputs.append(tables.sequences.table.source)  # a program with outputs numbers rows across the batch
        self.codes_by_id = build_codes_by_id(settings.config)
        self.codebook = Codebook(self.codes_by_id, settings.ignore_index)
        role_codes = sorted(set().union(*self.codes_by_id.values()))
        user_family_names = [family.name for family in self.families if not is_built_in(type(family))]
        self.program = Program(additions, outputs, role_codes, self.width if settings.details else 0, user_family_names)
        self._check_keys()

    def _check_keys(self) -> None:
        """Raise ValueError if a scalar is not a `Ratio`, or if its key is already in use."""
        source_by_key = dict.fromkeys(("id", "start", "end", "reverse"), "Report.per_sequence")
        counts = self.counts(self.make_empty_state())
        for family in self.families:
            for key, ratio in family.scalars(counts[family.name]).items():
                if not isinstance(ratio, Ratio):
                    raise ValueError(f"the scalar {key!r} of {family.name} must be a Ratio, not {type(ratio).__name__}")
                if source_by_key.setdefault(key, family.name) != family.name:
                    raise ValueError(f"{source_by_key[key]} and {family.name} both have the key {key!r}; rename one")

    def _build_additions(self, family: str, counters: Counters, tables: Tables) -> list[Column]:
        """Return the program nodes that add the `counters` of `family` to the totals and per-sequence rows."""
        additions = []
        totals = self.totals[family]
        per_sequence = self.per_sequence[family]
        for name, counter in counters.counters.items():
            for weight, cell in counter.additions:
                additions.append(add_to_totals(totals.first + totals.offsets[name], weight, cell, counter.size))
                if self.settings.details:
                    row = tables.sequence_in_batch(weight.table) * self.width
                    offset = self.size + per_sequence.first + per_sequence.offsets[name]
                    additions.append(
                        add_to_totals(offset, weight, row if cell is None or counter.coarse else row + cell)
                    )
        return additions

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments of `layout_from_dict`, for pickles: plain data, and the user's family classes."""
        user_families = {family.name: type(family) for family in self.families if not is_built_in(type(family))}
        return {"settings": self.settings.to_dict(), "own": user_families}

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_from_dict, tuple(self.to_dict().values())

    def make_empty_state(self) -> np.ndarray:
        state = np.zeros(self.size, dtype=np.int64)
        state[VERSION_SLOT] = STATE_VERSION
        return state

    def counts(self, state: Any) -> dict[str, Counts]:
        """Return each family's counters in `state`, omitting families that are `NOT_COUNTED`."""
        return {
            name: slots.unpack(slots.select_slots(state))
            for name, slots in self.totals.items()
            if state[slots.first] > NOT_COUNTED // 2
        }

    def counters(self, state: Any, family: Family | None) -> Counts:
        """Return views of the counters of `family`, which may be a stage, in `state`."""
        assert family is not None
        slots = self.totals[family.name]
        return slots.unpack(slots.select_slots(state))

    def unpack_sequence_counts(self, rows: np.ndarray, families: Iterable[str]) -> dict[str, Counts]:
        return {name: self.per_sequence[name].unpack(self.per_sequence[name].select_slots(rows)) for name in families}

    def scalars(self, counts: dict[str, Counts]) -> dict[str, Ratio]:
        """Return the ratio of each key of ``compute()``; NaN for a family that is missing from `counts`."""
        ratios: dict[str, Ratio] = {}
        for family in self.families:
            if family.name in counts:
                ratios |= family.scalars(counts[family.name])
            else:
                known = next(iter(counts))  # the released families are never lacking
                counter, shape = next(iter(self.totals[known].shapes.items()))
                axes = np.shape(counts[known][counter])[: np.ndim(counts[known][counter]) - len(shape)]
                unknown = Ratio(np.full(axes, np.nan), np.ones(axes), basis=np.zeros(axes))
                ratios |= dict.fromkeys(family.scalars(self.counts(self.make_empty_state())[family.name]), unknown)
        return ratios

    def tiers(self, counts: dict[str, Counts]) -> dict[str, Hits]:
        if lacking := self.describe_missing_families(counts):
            raise ValueError(lacking)
        return {tier: hits for family in self.families for tier, hits in family.tiers(counts[family.name]).items()}

    def describe_missing_families(self, counts: dict[str, Counts]) -> str | None:
        """Return a note that names the families missing from `counts`, or None."""
        if not (names := [name for name in self.totals if name not in counts]):
            return None
        return f"The loaded state has no counts of {', '.join(names)}, so those scores are NaN until the next reset()."

    def check(self, counts: dict[str, Counts]) -> None:
        """Raise ValueError if `counts` shows that a family used an out-of-range counter index."""
        for family in self.families:
            for name, rows in counts.get(family.name, {}).items():
                if name.endswith(OUT_OF_RANGE) and rows:
                    raise ValueError(
                        f"{family.name} gave its counter {name.removesuffix(OUT_OF_RANGE)!r} an index out of range in "
                        f"{rows:,} row(s); clip the index with .min() and .max(), or enlarge the axis"
                    )

    def compute_empty_scalars(self) -> dict[str, Ratio]:
        """Return every key of ``compute()``, with its ratio before any update."""
        ratios = self.scalars(self.counts(self.make_empty_state()))
        return ratios | dict.fromkeys(CONFIDENCE_KEYS if self.settings.has_confidence else (), Ratio(0, 0))

    def check_key(self, key: str) -> Ratio:
        """Raise unless ``key`` is a key of ``compute()``, and return its ratio before any update."""
        known = self.compute_empty_scalars()
        if key in CONFIDENCE_KEYS and key not in known:
            raise ValueError(f"{key} needs Stitched with a decoder and a reference")
        if not isinstance(key, str) or key not in known:
            raise ValueError(f"{key!r} is not a result of these metrics; choose from {', '.join(known)}")
        return known[key]


get_state_layout = functools.cache(StateLayout)


def layout_from_dict(settings: dict[str, Any], user_families: Mapping[str, type[Family]] = {}) -> StateLayout:
    """Return the layout of the stored `settings`. Pickles call this with the values of `StateLayout.to_dict`."""
    return get_state_layout(Settings.from_dict(settings, user_families))
