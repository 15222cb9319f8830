"""Pickles of metrics and of the callback."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._engine.layout import StateLayout, layout_from_dict


class _Engine(NamedTuple):
    """The former class that counted a metric's batches."""

    layout: StateLayout
    backend: str
    decoder: Any = None


class _Setup(NamedTuple):
    """A metric's engine and options."""

    engine: _Engine
    key: Any
    prefix: str
    zero_division: float
    config: Any = None
    truncated: str = "skip"


def migrate_metric_attributes(state: dict[str, Any], is_stitched: bool) -> dict[str, Any]:
    """Convert `state`, the pickled attributes of a metric, to the current format."""
    if "_pipeline" in state:
        return state
    state = {name: value for name, value in state.items() if name not in ("_layout", "_turns")}
    if "_scorer" in state:  # of commit 618d89f, which kept the vector under the state's name
        state["_setup"] = _Setup(*map(state.pop, ("_scorer", "_key", "_prefix", "_zero_division")))
        state["_vector"] = state.pop(state["_counts_name"])
    (layout, backend, decoder), key, prefix, zero_division, config, truncated = state.pop("_setup")
    config = config or layout.settings.config
    reference = state.pop("_reference", None)
    reference = reference and (reference.annotation, config)
    state["_pipeline"] = {"layout": layout.to_dict(), "backend": backend, "decoder": decoder, "reference": reference}
    state["_options"] = {
        "label_config": config, "key": key, "prefix": prefix, "zero_division": zero_division, "truncated": truncated,
        "is_unit_given": is_stitched,  # a `Stitched` keeps the unit that it had
    }  # fmt: skip
    return state


def migrate_callback_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Convert `state`, the pickled attributes of a callback, to the current format."""
    state = {name: value for name, value in state.items() if name != "_names"}
    if "_template" in state:  # of commit 618d89f, which took one metric and no dict
        state |= {"_templates": {"": state.pop("_template")}, "_feeds": [], "_stitched": {}}
    return state


def _map_to_public_paths(*names: str) -> dict[str, Any]:
    """Map each of `names` to the import path of the public name, for `FORMER_MODULES`."""
    return {name: f"gtbench_torch:{name}" for name in names}


FORMER_MODULES: dict[str, dict[str, Any]] = {
    # Of commit 618d89f.
    "_counting.plan": {"plan_from_dict": layout_from_dict},
    "_counting.scorer": {"Scorer": _Engine},
    "_families.boundaries": _map_to_public_paths("BoundaryExactness"),
    "_families.depth": _map_to_public_paths("DiagnosticDepth"),
    "_families.gene_match": _map_to_public_paths("GeneMatch"),
    "_families.indels": _map_to_public_paths("Indel"),
    "_families.nucleotides": _map_to_public_paths("NucleotideClassification"),
    "_families.phase": _map_to_public_paths("PhaseDrift"),
    "_families.region_discovery": _map_to_public_paths("RegionDiscovery"),
    "_families.structural_coherence": _map_to_public_paths("StructuralCoherence"),
    "_families.transitions": _map_to_public_paths("TransitionAnalysis"),
    "_stitching.metric": _map_to_public_paths("Stitched"),
    "_suite": _map_to_public_paths("EvalMetrics", "GeneStructureMetrics"),
    # Of commit b3eaaee.
    "_engine.scoring": {"Engine": _Engine},
    "metrics._base": {"Setup": _Setup},
    "metrics._combined": _map_to_public_paths("GeneStructureMetrics"),
    "metrics._decoding": {"DecodingEngine": _Engine},
    "metrics._single": _map_to_public_paths(
        "BoundaryExactness",
        "DiagnosticDepth",
        "GeneMatch",
        "Indel",
        "NucleotideClassification",
        "PhaseDrift",
        "RegionDiscovery",
        "Sites",
        "StructuralCoherence",
        "TransitionAnalysis",
    ),
    "metrics._state": {"_Turns": object},
    "metrics._suite": _map_to_public_paths("EvalMetrics"),
}
