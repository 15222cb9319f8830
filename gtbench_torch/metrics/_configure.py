"""Build a `Pipeline` from a metric's options. The commands need only this module, which imports no TorchMetrics."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from .._engine.families import BUILT_IN_FAMILIES
from .._engine.family import Family, bind_family, get_option_defaults
from .._engine.family_names import DEFAULT_FAMILIES, EvalMetrics, FamilyName, check_names
from .._engine.layout import get_state_layout
from .._engine.settings import Settings
from .._engine.stages import DecodingCounts
from .._errors import make_value_error
from .._labels import LabelConfig, build_codes_by_id, check_config
from ..decode import Decoder
from ._pipeline import Pipeline

MetricNames = Iterable[EvalMetrics | str | Family | type[Family]] | EvalMetrics | FamilyName | None

#: Such as ``unit``. Each goes to the built-in families that have a field of its name.
_FAMILY_OPTIONS = {name for kind in BUILT_IN_FAMILIES.values() for name in get_option_defaults(kind)}


def build_pipeline(
    config: LabelConfig,
    metrics: MetricNames = None,
    backend: str = "auto",
    decoder: Decoder | None = None,
    **options: Any,
) -> Pipeline:
    """Return the pipeline of a `GeneStructureMetrics`. `options` are fields of `Settings` and of the families."""
    check_config(config)
    family_options = {name: options.pop(name) for name in _FAMILY_OPTIONS & options.keys()}
    if family_options.get("unit", "") is None:
        del family_options["unit"]
    if config.reverse_strand is not None:  # each base would count once for each strand
        family_options["label_scores"] = False
    families = tuple(bind_family(family, config) for family in _select_families(metrics, config, family_options))
    if decoder is not None:
        options["decoding"] = make_decoding_stage(decoder, config, options.get("merge_roles"))
        if options.get("class_dim") is None:
            options["class_dim"] = decoder.class_dim
    return Pipeline(get_state_layout(Settings(config, families, **options)), backend, decoder)


def _select_families(metrics: MetricNames, config: LabelConfig, options: dict[str, Any]) -> list[Family | type[Family]]:
    """Return the built-in families of `metrics` in `EvalMetrics` order, then the custom ones in input order."""
    metrics = DEFAULT_FAMILIES if metrics is None else metrics
    is_collection = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    entries: list[Any] = list(metrics) if is_collection else [metrics]  # type: ignore[arg-type]
    custom = [
        entry
        for entry in entries
        if isinstance(entry, Family) or (isinstance(entry, type) and issubclass(entry, Family))
    ]
    names = [entry for entry in entries if entry not in custom]
    check_names(names, allow_empty=bool(custom))
    requested_names = {str(name).upper() for name in names}
    families = []
    for name, family_class in BUILT_IN_FAMILIES.items():
        # Constructed even if it is not selected, so that invalid options always raise.
        family = family_class(
            **{option: options[option] for option in get_option_defaults(family_class) if option in options}
        )
        if name in requested_names or ("ALL" in requested_names and family_class.applies_to(config)):
            families.append(family)
    return [*families, *custom]


def make_decoding_stage(decoder: Decoder, config: LabelConfig, merge_roles: str | None) -> DecodingCounts:
    """Validate `decoder` against `config` and `merge_roles`, and return its stage of the state layout."""
    if not isinstance(decoder, Decoder):
        raise ValueError(f"decoder must be a Decoder, such as Decoder(label_config), not {type(decoder).__name__}")
    if merge_roles is not None:
        raise make_value_error("{merge_roles} cannot go with a decoder, which needs the score of each id; leave it out")
    decoder_config = decoder.label_config
    if decoder_config.label_names != config.label_names or build_codes_by_id(decoder_config) != build_codes_by_id(
        config
    ):
        raise ValueError(
            f"the decoder gives the ids other roles than the metric does: {decoder_config} against {config}"
        )
    return DecodingCounts(json.dumps(decoder.settings))
