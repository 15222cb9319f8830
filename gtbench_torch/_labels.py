"""What label ids mean: roles, scopes and the presets of known gene finders."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

from ._errors import Option, check_choice, make_value_error, validate_integer
from ._public import public

MAX_LABEL = 65_535

Ids = int | Sequence[int]
Scope = Literal["transcript_exon", "cds"]
Preset = Literal["bend", "helixer", "tiberius", "annevo", "genecad", "tiberius5", "annevo15", "ntv3", "geneml"]
#: In the order in which they win, where a target's base has several.
Mark = Literal["start", "stop", "before_intron", "after_intron"]


class Role(enum.Enum):
    """Roles in the order of every matrix axis. Each value is the field that holds the role's ids."""

    NONCODING = "background_label"
    EXON = "exon_label"
    FIVE_PRIME_UTR = "five_prime_utr_label"
    CDS = "cds_label"
    THREE_PRIME_UTR = "three_prime_utr_label"
    UTR = "utr_label"
    INTRON = "intron_label"
    SPLICE_DONOR = "splice_donor_label"
    SPLICE_ACCEPTOR = "splice_acceptor_label"


UTR_ROLES = (Role.FIVE_PRIME_UTR, Role.THREE_PRIME_UTR, Role.UTR)
EXONIC_ROLES = (Role.EXON, Role.CDS, *UTR_ROLES)


#: The scopes that the user did not give. They are plain strings that only their identity tells from given ones, so that
#: they survive ``dataclasses.replace`` and can be stored anywhere.
_DEFAULT_SCOPES: dict[str, Any] = {scope: "".join(list(scope)) for scope in get_args(Scope)}


@public()
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LabelConfig:
    """The role of each label id. Every ``*_label`` is an id from 0 to 65,535, or a list of them.

    Give either ``exon_label``, or ``cds_label`` with any UTR labels. ``evaluation_scope`` says what
    counts as an exon: ``"transcript_exon"`` (UTRs included) or ``"cds"``. If it is not given, it is
    ``"cds"`` against a reference where there are CDS ids. ``reverse_strand`` names the ids of the minus strand in a
    track that holds both; each row is then scored twice.

    ``phases`` and ``marks`` tell ids of one role apart, for `Decoder` and for training targets. No metric reads them,
    and configurations that differ only in them are equal. A phase, of a CDS or intron id, is the number of coding bases
    before that base in its gene, modulo 3. A mark, of an exonic id, says that the base is in the ``"start"`` or
    ``"stop"`` codon, or is an exon's last ``"before_intron"`` or its first ``"after_intron"``.

    >>> LabelConfig(background_label=0, cds_label=[1, 2, 3], intron_label=4).label_names
    ['NONCODING', 'CDS', 'INTRON']
    """

    background_label: Ids
    exon_label: Ids | None = None
    cds_label: Ids | None = None
    five_prime_utr_label: Ids | None = None
    three_prime_utr_label: Ids | None = None
    utr_label: Ids | None = None
    intron_label: Ids | None = None
    splice_donor_label: Ids | None = None
    splice_acceptor_label: Ids | None = None
    evaluation_scope: Scope = _DEFAULT_SCOPES["transcript_exon"]
    reverse_strand: LabelConfig | None = None
    phases: Mapping[int, int] | None = dataclasses.field(default=None, compare=False)
    marks: Mapping[int, Mark] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        role_by_id: dict[int, Role] = {}
        for role in Role:
            field_value = getattr(self, role.value)
            if field_value is None and role is not Role.NONCODING:
                continue
            ids = _validate_label_ids(role.value, field_value)
            object.__setattr__(self, role.value, ids[0] if len(ids) == 1 else ids)
            for label in ids:
                if role_by_id.setdefault(label, role) is not role:
                    raise make_value_error(
                        "id {} has two roles: {} and {}", label, Option(role_by_id[label].value), Option(role.value)
                    )
        self._check_roles()
        self._normalize_label_mapping("phases", role_by_id, (Role.CDS, Role.INTRON), (0, 1, 2))
        self._normalize_label_mapping("marks", role_by_id, EXONIC_ROLES, get_args(Mark))
        if self.reverse_strand is not None:
            self._normalize_reverse_strand(self.reverse_strand)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"has_default_scope": True} if has_default_scope(self) else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("has_default_scope", False):
            vars(self)["evaluation_scope"] = _DEFAULT_SCOPES[self.evaluation_scope]

    def _check_roles(self) -> None:
        if (self.exon_label is None) == (self.cds_label is None):
            raise make_value_error("give either {exon_label}, or {cds_label} with any UTR labels")
        if self.exon_label is not None and any(role in get_roles(self) for role in UTR_ROLES):
            raise make_value_error("UTR labels go with {cds_label}, not with {exon_label}")
        if (self.splice_donor_label is None) != (self.splice_acceptor_label is None):
            raise make_value_error("give {splice_donor_label} and {splice_acceptor_label} together, or neither")
        check_choice("evaluation_scope", self.evaluation_scope, ("transcript_exon", "cds"))
        if self.evaluation_scope == "cds" and self.cds_label is None:
            raise make_value_error(
                "{evaluation_scope} needs {}", Option("cds_label", missing=True), evaluation_scope="cds"
            )

    def _normalize_label_mapping(
        self, field: str, role_by_id: dict[int, Role], roles: Sequence[Role], choices: Sequence[Any]
    ) -> None:
        """Validate and sort the mapping `field`, whose ids must have one of `roles` and whose values are `choices`."""
        if (field_value := getattr(self, field)) is None:
            return
        if not isinstance(field_value, Mapping):
            raise ValueError(f"{field} must be a dict by label id, not {type(field_value).__name__}")
        normalized = {}
        for label, value in sorted(
            (validate_integer(f"each id of {field}", label), entry) for label, entry in field_value.items()
        ):
            if role_by_id.get(label) not in roles:
                allowed_roles = " or ".join(role.value for role in roles if role in get_roles(self)) or roles[0].value
                raise ValueError(f"{field} names the id {label}, which is no {allowed_roles}")
            check_choice(f"{field}[{label}]", value, choices)
            normalized[label] = choices[choices.index(value)]
        object.__setattr__(self, field, normalized or None)

    def _normalize_reverse_strand(self, other: LabelConfig) -> None:
        if not isinstance(other, LabelConfig) or other.reverse_strand is not None:
            raise ValueError("reverse_strand must be a LabelConfig with no reverse_strand of its own")
        if get_roles(other) != get_roles(self):
            raise ValueError(f"reverse_strand has the roles {other.label_names}, but needs {self.label_names}")
        # One scope holds for both strands.
        object.__setattr__(self, "reverse_strand", dataclasses.replace(other, evaluation_scope=self.evaluation_scope))

    @classmethod
    def preset(cls, name: Preset, evaluation_scope: Scope | None = None) -> LabelConfig:
        """The labels of a known gene finder, with their phases and marks.

        Presets that have CDS ids default to the ``"cds"`` scope.
        """
        check_choice("preset", name, PRESETS)
        fields = PRESETS[name]
        default = "cds" if "cds_label" in fields else "transcript_exon"
        return config_from_dict({**fields, "evaluation_scope": evaluation_scope or default})

    @property
    def label_names(self) -> list[str]:
        """The roles in use, in the order of every matrix axis."""
        return [role.name for role in get_roles(self)]

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        arguments = (f"{field.name}={value!r}" for field, value in values if value is not field.default)
        return f"LabelConfig({', '.join(arguments)})"


def has_default_scope(config: LabelConfig) -> bool:
    """Return whether the ``evaluation_scope`` of `config` was not given."""
    return config.evaluation_scope is _DEFAULT_SCOPES[config.evaluation_scope]


def resolve_reference_scope(config: LabelConfig) -> LabelConfig:
    """Return `config` as it is scored against a reference, whose UTR ends few models or baselines can match."""
    if has_default_scope(config) and config.cds_label is not None:
        return dataclasses.replace(config, evaluation_scope=_DEFAULT_SCOPES["cds"])
    return config


def get_roles(config: LabelConfig) -> list[Role]:
    return [role for role in Role if getattr(config, role.value) is not None]


def get_scope_roles(config: LabelConfig) -> tuple[Role, ...]:
    return (Role.CDS,) if config.evaluation_scope == "cds" else EXONIC_ROLES


def get_strand_configs(config: LabelConfig) -> list[LabelConfig]:
    return [config] if config.reverse_strand is None else [config, config.reverse_strand]


def get_role_ids(config: LabelConfig, role: Role) -> tuple[int, ...]:
    ids = getattr(config, role.value)
    return (ids,) if isinstance(ids, int) else ids or ()


def get_role_code(config: LabelConfig, role: Role) -> int:
    """Return the code of `role` in a run: its axis index plus one, since 0 means masked."""
    return get_roles(config).index(role) + 1


def build_codes_by_id(config: LabelConfig) -> dict[int, tuple[int, ...]]:
    """Return each id's role code on each strand. On one strand, the ids of the other are background."""
    strand_codes = [
        {i: code for code, role in enumerate(get_roles(config), start=1) for i in get_role_ids(strand, role)}
        for strand in get_strand_configs(config)
    ]
    background = get_role_code(config, Role.NONCODING)
    return {i: tuple(codes.get(i, background) for codes in strand_codes) for i in sorted(set().union(*strand_codes))}


def find_matching_ids(
    config: LabelConfig, role: Role, phase: int | None, marks: Collection[str], channels: int = MAX_LABEL + 1
) -> list[int]:
    """Return the ids below `channels` that match `role` and `phase`, sorted; only those with `marks`, if any exist."""
    ids = get_role_ids(config, role) + (get_role_ids(config, Role.UTR) if role in UTR_ROLES[:2] else ())
    phase_by_id = config.phases or {}
    mark_by_id = config.marks or {}
    ids = tuple(i for i in sorted(ids) if i < channels and (phase is None or phase_by_id.get(i, phase) == phase))
    return [i for i in ids if mark_by_id.get(i) in marks] or [i for i in ids if i not in mark_by_id]


def config_to_dict(config: LabelConfig) -> dict[str, Any]:
    """Return the fields of `config` that metrics read, for JSON."""
    fields = {role.value: getattr(config, role.value) for role in get_roles(config)}
    fields["evaluation_scope"] = "cds" if config.evaluation_scope == "cds" else "transcript_exon"  # as if given
    if config.reverse_strand is not None:
        fields["reverse_strand"] = config_to_dict(config.reverse_strand)
    return fields


def config_from_dict(fields: dict[str, Any]) -> LabelConfig:
    if "reverse_strand" in fields:
        fields = {**fields, "reverse_strand": config_from_dict(fields["reverse_strand"])}
    return LabelConfig(**fields)


def check_config(label_config: LabelConfig) -> LabelConfig:
    if not isinstance(label_config, LabelConfig):
        raise ValueError(f"label_config must be a LabelConfig, not {type(label_config).__name__}")
    return label_config


def _validate_label_ids(field: str, field_value: Any) -> tuple[int, ...]:
    """Validate `field_value`, one label id or several, and return the distinct ids in ascending order."""
    is_collection = (
        isinstance(field_value, Iterable) and not isinstance(field_value, str) and getattr(field_value, "ndim", 1) > 0
    )
    ids = set()
    for label in field_value if is_collection else [field_value]:  # one by one, so that a huge range is refused at once
        label = validate_integer(field, label.item() if getattr(label, "ndim", None) == 0 else label)
        if not 0 <= label <= MAX_LABEL:
            raise make_value_error("{} holds {}, but label ids run from 0 to {:,}", Option(field), label, MAX_LABEL)
        ids.add(label)
    if not ids:
        raise make_value_error("{} is an empty list; give at least one id", Option(field))
    return tuple(sorted(ids))


def _build_intron_marks(before: range, after: range) -> dict[int, str]:
    return dict.fromkeys(before, "before_intron") | dict.fromkeys(after, "after_intron")


PRESETS: dict[str, dict[str, Any]] = {
    # Which of BEND's ids 5 and 7 is the donor is not documented, so splice sites count as intron.
    "bend": {
        "background_label": 8,
        "exon_label": 0,
        "intron_label": (1, 2, 3),
        "reverse_strand": {"background_label": 8, "exon_label": 4, "intron_label": (5, 6, 7)},
    },
    "helixer": {"background_label": 0, "utr_label": 1, "cds_label": 2, "intron_label": 3},
    "tiberius": {
        "background_label": 0,
        "intron_label": range(1, 4),
        "cds_label": range(4, 15),
        "phases": dict(enumerate((2, 0, 1, 0, 1, 2, 0, 1, 2, 0, 2, 0, 1, 2), start=1)),
        "marks": {7: "start", 14: "stop"} | _build_intron_marks(before=range(8, 11), after=range(11, 14)),
    },
    "tiberius5": {"background_label": 0, "intron_label": 1, "cds_label": range(2, 5), "phases": {2: 0, 3: 1, 4: 2}},
    "annevo": {"background_label": 0, "cds_label": range(1, 4), "intron_label": 4, "phases": {1: 0, 2: 2, 3: 1}},
    "annevo15": {
        "background_label": 0,
        "cds_label": (*range(1, 4), *range(7, 15)),
        "intron_label": range(4, 7),
        "phases": dict(enumerate((0, 2, 1, 1, 0, 2, 0, 2, 1, 0, 2, 1), start=1)),
        "marks": {13: "start", 14: "stop"} | _build_intron_marks(before=range(7, 10), after=range(10, 13)),
    },
    "genecad": {
        "background_label": 0,
        "intron_label": range(1, 5),
        "five_prime_utr_label": range(5, 9),
        "cds_label": range(9, 13),
        "three_prime_utr_label": range(13, 17),
    },
    # As in NTv3's own HMM: its intron_p0 follows a base of phase 0, and its start and stop are one base each.
    "ntv3": {
        "background_label": 0,
        "intron_label": range(1, 4),
        "cds_label": range(4, 15),
        "phases": dict(enumerate((1, 2, 0, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 2), start=1)),
        "marks": {13: "start", 14: "stop"} | _build_intron_marks(before=range(10, 13), after=range(7, 10)),
    },
    # The phases restrict id 3 to the start codon's first base, and id 4 to the stop codon's last.
    "geneml": {
        "background_label": 0,
        "cds_label": range(1, 6),
        "intron_label": 6,
        "phases": {3: 0, 4: 2},
        "marks": {1: "after_intron", 2: "before_intron", 3: "start", 4: "stop"},
    },
}
