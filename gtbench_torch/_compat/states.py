"""Migrate metric states that lack a newer family, and those of version 1.

A state of version 1 has the current counters, but was counted under other defaults, and its input was not validated. It
keeps its version through updates and merges, and so its results, until ``reset()``. `version_1` has the classes that
compute them. It imports the metrics, so this module imports it on demand.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._engine.family_names import DEFAULT_FAMILIES, SHORT_FORM_FAMILIES
from .._engine.layout import NOT_COUNTED, STATE_VERSION, VERSION_SLOT, StateLayout, get_state_layout
from .._engine.records import SEQUENCES, Records
from .._engine.stages import DecodingCounts
from .._labels import has_default_scope
from .data import LEGACY_TABLES
from .state_version import is_version_1

#: The last family of ``metrics="all"`` in the first release. Later ones follow it.
_LAST_OF_FIRST_RELEASE = "DIAGNOSTIC_DEPTH"
_COHERENCE = "STRUCTURAL_COHERENCE"
_NUCLEOTIDES = "NUCLEOTIDE_CLASSIFICATION"


def generate_candidate_layouts(pipeline: Any, states: dict[str, Any], is_unit_default: bool) -> Iterator[StateLayout]:
    """Yield each layout in which the program that now builds `pipeline` may have stored `states`, the current first.

    `is_unit_default` is True if the unit is the gene only by the default of `Stitched`.
    """
    yield from _generate_truncated_layouts(pipeline.layout)
    if (legacy_pipeline := _apply_legacy_scope(pipeline)) is not pipeline:
        yield from _generate_truncated_layouts(legacy_pipeline.layout)
    pipeline = legacy_pipeline
    if not any(map(is_version_1, states.values())):
        return
    layout = pipeline.layout
    if (stage := layout.settings.decoding) is not None:
        options = {name: value for name, value in stage.options.items() if name != "use_dna"}
        layout = get_state_layout(dataclasses.replace(layout.settings, decoding=DecodingCounts(json.dumps(options))))
    references: Iterable[Any] = [None]
    if pipeline.reference is not None:
        from .version_1 import generate_legacy_references

        references = generate_legacy_references(pipeline.reference.annotation, pipeline.reference.config)
    for reference in references:
        legacy_layout = _apply_legacy_defaults(layout, reference)
        yield from _generate_truncated_layouts(legacy_layout)
        if is_unit_default:
            yield from _generate_truncated_layouts(_replace_family_options(legacy_layout, _COHERENCE, unit="sequence"))


def _apply_legacy_scope[Pipeline: Any](pipeline: Pipeline) -> Pipeline:
    """Return `pipeline` with the scope that was the default against a reference up to version 2."""
    reference = pipeline.reference
    if reference is None or not has_default_scope(reference.config) or reference.config.cds_label is None:
        return pipeline
    config = dataclasses.replace(reference.config, evaluation_scope="transcript_exon")
    reference = type(reference)(reference.annotation, config)
    levels = dataclasses.replace(pipeline.settings.levels, reference=reference.fingerprint)
    layout = get_state_layout(dataclasses.replace(pipeline.settings, config=reference.config, levels=levels))
    return dataclasses.replace(pipeline, layout=layout, reference=reference)


def _apply_legacy_defaults(layout: StateLayout, reference: Any) -> StateLayout:
    """Return `layout` with the defaults of version 1. Any levels need exact ends, and are of the legacy `reference`."""
    layout = _replace_family_options(layout, _NUCLEOTIDES, label_scores=True)
    if (stage := layout.settings.levels) is None:
        return layout
    stage = dataclasses.replace(stage, reference=reference.fingerprint, terminal_tolerance=0)
    return get_state_layout(dataclasses.replace(layout.settings, levels=stage))


def _generate_truncated_layouts(layout: StateLayout) -> Iterator[StateLayout]:
    """Yield `layout`, and then the layouts without its last families, which ``"all"`` did not always include."""
    yield layout
    families = layout.settings.families
    names = [family.name for family in families]
    if tuple(names) == SHORT_FORM_FAMILIES:  # which were the default ones up to version 2
        yield get_state_layout(dataclasses.replace(layout.settings, families=families[: len(DEFAULT_FAMILIES)]))
    min_count = names.index(_LAST_OF_FIRST_RELEASE) + 1 if _LAST_OF_FIRST_RELEASE in names else len(names)
    for family_count in range(min_count, len(names)):
        yield get_state_layout(dataclasses.replace(layout.settings, families=families[:family_count]))


def upgrade_version(state: Tensor) -> None:
    """Mark a `state` of version 2 as current. Only the form of its records differs."""
    if int(state[VERSION_SLOT]) == 2:
        state[VERSION_SLOT] = STATE_VERSION


def migrate_state(
    state: Tensor, parts: list[Records], stored_layout: StateLayout, current_layout: StateLayout, is_stitched: bool
) -> Tensor:
    """Return `state` converted from `stored_layout` to `current_layout`, and convert the records `parts` in place."""
    state = torch.nn.functional.pad(state, (0, current_layout.size - stored_layout.size))
    if is_stitched:
        # Every family recounts the windows, so an unused counter can record that the unit was the sequence.
        if _is_by_sequence(stored_layout) and not _is_by_sequence(current_layout):
            state[current_layout.totals[_COHERENCE].first] = 1
        return state
    for name in current_layout.totals.keys() - stored_layout.totals.keys():
        state[current_layout.totals[name].first] = NOT_COUNTED
    for part in parts if stored_layout is not current_layout else ():
        counts = part.tables[SEQUENCES]["counts"]
        part.tables[SEQUENCES]["counts"] = np.pad(counts, ((0, 0), (0, current_layout.width - counts.shape[1])))
        for table, names in current_layout.lists.items():
            part.tables.setdefault(table, dict.fromkeys(names, np.zeros(0, dtype=np.int64)))
    return state


def identify_legacy_reference(pipeline: Any, state: Tensor, stored_layout: StateLayout) -> None:
    """For a `state` of version 1, keep only the legacy table whose fingerprint is in `stored_layout`."""
    if pipeline.reference is None or stored_layout.settings.levels is None or not is_version_1(state):
        return
    fingerprint = stored_layout.settings.levels.reference
    # A state that was saved again has the current fingerprint, which identifies no legacy table.
    if fingerprint not in (pipeline.reference.fingerprint, _apply_legacy_scope(pipeline).reference.fingerprint):
        from .version_1 import generate_legacy_references

        annotation = pipeline.reference.annotation
        references = generate_legacy_references(annotation, stored_layout.settings.config)
        reference = next(reference for reference in references if reference.fingerprint == fingerprint)
        LEGACY_TABLES[annotation] = [reference.annotation.table]


def restore_legacy_reference(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a metric's `attributes` without a pickled result of `migrate_pipeline`, and register its legacy table."""
    if not isinstance(pickled := attributes.get("_loaded_pipeline"), dict):
        return attributes
    if pickled["reference"] is not None:
        LEGACY_TABLES[attributes["_pipeline"].reference.annotation] = [pickled["reference"][0].table]
    return attributes | {"_loaded_pipeline": None}


def migrate_pipeline[Pipeline: Any](pipeline: Pipeline, state: Tensor, is_stitched: bool) -> Pipeline | None:
    """Return the variant of `pipeline` that gives a `state` of version 1 its stored results, and None for others."""
    if state.is_meta or not is_version_1(state):
        return None
    from .version_1 import LegacyEpoch, select_legacy_reference

    pipeline = _apply_legacy_scope(pipeline)
    reference = pipeline.reference and select_legacy_reference(pipeline.reference)
    layout = _apply_legacy_defaults(pipeline.layout, reference)
    if is_stitched and _COHERENCE in layout.totals and state[layout.totals[_COHERENCE].first]:
        layout = _replace_family_options(layout, _COHERENCE, unit="sequence")
    return dataclasses.replace(
        pipeline, layout=layout, reference=reference, validates_input=False, epoch_class=LegacyEpoch
    )


def _is_by_sequence(layout: StateLayout) -> bool:
    return layout.settings != layout.settings.replace_family_options(_COHERENCE, unit="gene")


def _replace_family_options(layout: StateLayout, family: str, **options: Any) -> StateLayout:
    """Return `layout` with the `options` of `family` replaced."""
    return get_state_layout(layout.settings.replace_family_options(family, **options))
