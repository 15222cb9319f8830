"""Every option that decides what is counted."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from .._errors import LABEL_CONFIG, check_choice, make_value_error, validate_integer
from .._labels import LabelConfig, build_codes_by_id, config_from_dict, config_to_dict
from .families import BUILT_IN_FAMILIES
from .families.structural_coherence import CoherenceFamily
from .family import USER_FAMILIES, Family, get_option_defaults
from .stages import DecodingCounts, LevelCounts
from .tables import StopCodon

_OPTIONS = ("ignore_index", "class_dim", "merge_roles", "infer_introns", "details", "stop_codon")
_STAGES: dict[str, type[Family]] = {"decoding": DecodingCounts, "levels": LevelCounts}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The labels, families, stages and options of a metric. Equal settings count alike, and their states add up."""

    config: LabelConfig
    families: tuple[Family, ...]
    decoding: DecodingCounts | None = None
    levels: LevelCounts | None = None
    ignore_index: int | None = None
    class_dim: int | None = None
    merge_roles: str | None = None
    infer_introns: bool = False
    details: bool = False
    stop_codon: StopCodon = "exact"

    def __post_init__(self) -> None:
        # Equal settings share one layout, so they must not hold what equality overlooks.
        config = config_from_dict(config_to_dict(self.config))
        object.__setattr__(self, "config", config)
        object.__setattr__(
            self, "families", tuple(dataclasses.replace(family, config=config) for family in self.families)
        )
        if len({family.name for family in self.families}) < len(self.families):
            raise ValueError(f"metrics holds two families of one name: {[family.name for family in self.families]}")
        check_choice("stop_codon", self.stop_codon, ("exact", "either"))
        check_choice("merge_roles", self.merge_roles, (None, "logits", "probabilities"))
        for name in ("infer_introns", "details"):
            check_choice(name, getattr(self, name), (False, True))
            object.__setattr__(self, name, bool(getattr(self, name)))
        for name in ("ignore_index", "class_dim"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, validate_integer(name, getattr(self, name)))
        check_choice("class_dim", self.class_dim, (None, 1, 2, -2, -1))
        if self.ignore_index is not None:
            _check_ignore_index(self.ignore_index, self.config)
        if self.infer_introns and self.config.intron_label is None:
            raise make_value_error(
                "{infer_introns} needs an {intron_label} in {}; the data need not use it",
                LABEL_CONFIG,
                infer_introns=True,
            )

    @property
    def counted(self) -> tuple[Family, ...]:
        """All that has counters, in the state's order. The stages come first, so that ``"all"`` can grow at its end."""
        return *(stage for stage in (self.levels, self.decoding) if stage is not None), *self.families

    @property
    def has_confidence(self) -> bool:
        """Whether decoded genes, which have a confidence, are compared with a reference."""
        return self.decoding is not None and self.levels is not None

    @property
    def unit(self) -> str | None:
        """What structural coherence takes for a transcript, ``"sequence"`` or ``"gene"``; None without that family."""
        return next((family.unit for family in self.families if isinstance(family, CoherenceFamily)), None)

    def replace_family_options(self, name: str, **options: Any) -> Settings:
        """Return a copy in which the family `name`, if present, has `options`."""
        families = (
            dataclasses.replace(family, **options) if family.name == name else family for family in self.families
        )
        return dataclasses.replace(self, families=tuple(families))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings for JSON. Default options are omitted, so that a new option changes no digest."""

        def get_non_default_options(owner: Any, defaults: dict[str, Any]) -> dict[str, Any]:
            return {name: getattr(owner, name) for name, default in defaults.items() if getattr(owner, name) != default}

        return {
            "label_config": config_to_dict(self.config),
            "families": {
                family.name: get_non_default_options(family, get_option_defaults(type(family)))
                for family in self.counted
            },
            **get_non_default_options(self, {name: getattr(Settings, name) for name in _OPTIONS}),
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any], user_families: Mapping[str, type[Family]] = {}) -> Settings:
        """Undo `to_dict`. The families in `user_families` take precedence over any others of their names."""
        fields = dict(fields)
        family_classes = {**BUILT_IN_FAMILIES, **USER_FAMILIES, **user_families}
        config = config_from_dict(fields.pop("label_config"))
        counted = dict(fields.pop("families"))
        fields |= {
            field: family_class(**counted.pop(family_class.name))
            for field, family_class in _STAGES.items()
            if family_class.name in counted
        }
        families = tuple(family_classes[name](config=config, **options) for name, options in counted.items())
        return cls(config, families, **fields)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the settings, which is the same in every process and release."""
        return hashlib.sha256(json.dumps(self.to_dict(), sort_keys=True).encode()).hexdigest()[:14]


def _check_ignore_index(ignore_index: int, config: LabelConfig) -> None:
    if ignore_index in build_codes_by_id(config):
        raise make_value_error(
            "{ignore_index} is also a label id with a role; choose another value", ignore_index=ignore_index
        )
    if not -(2**63) <= ignore_index < 2**63:
        raise make_value_error("{ignore_index} does not fit in 64 bits", ignore_index=ignore_index)
