"""One label track from independent probabilities, of which a base may have several or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._errors import check_choice
from .._labels import LabelConfig, Role, get_role_ids
from ._phase_labels import get_unmarked_label

FeatureRole = Literal[
    "background", "splice_donor", "splice_acceptor", "cds", "five_prime_utr", "three_prime_utr", "utr", "exon", "intron"
]

#: The roles whose id a feature can take, the most specific first. The keys are in the default order of precedence.
_CANDIDATE_ROLES: dict[FeatureRole, tuple[Role, ...]] = {
    "background": (Role.NONCODING,),
    "splice_donor": (Role.SPLICE_DONOR,),
    "splice_acceptor": (Role.SPLICE_ACCEPTOR,),
    "cds": (Role.CDS, Role.EXON),
    # Exons include their UTRs, so where CDS is scored the UTRs override them, at least as background.
    "five_prime_utr": (Role.FIVE_PRIME_UTR, Role.UTR, Role.EXON, Role.NONCODING),
    "three_prime_utr": (Role.THREE_PRIME_UTR, Role.UTR, Role.EXON, Role.NONCODING),
    "utr": (Role.UTR, Role.EXON, Role.NONCODING),
    "exon": (Role.EXON, Role.CDS),
    "intron": (Role.INTRON,),
}
FEATURE_ROLES = tuple(_CANDIDATE_ROLES)
_SEGMENTNT_ROLES: dict[str, FeatureRole] = {
    "splice_donor": "splice_donor",
    "splice_acceptor": "splice_acceptor",
    "5UTR": "five_prime_utr",
    "3UTR": "three_prime_utr",
    "exon": "exon",
    "intron": "intron",
}
#: Keys are in lower case. NTv3 has UTRs for each strand, and both must override its single exon feature.
_ROLES_BY_ALIAS: dict[str, FeatureRole] = {
    f"{end}utr{strand}": _SEGMENTNT_ROLES[f"{end}UTR"] for end in "53" for strand in ("", "+", "-")
}
_DEFAULT_THRESHOLD = 0.5


def multilabel_track(
    probabilities: Tensor,
    features: Sequence[str],
    label_config: LabelConfig,
    *,
    threshold: float | Sequence[float] | Mapping[str, float] = 0.5,
    roles: Mapping[str, FeatureRole] | None = None,
) -> Tensor:
    """Return labels ``[..., L]``: at each base that of the first feature above its threshold, else background.

    A decoder needs scores instead of labels; see `convert_multilabel_scores`.

    Args:
        probabilities: ``[..., L, F]`` after a sigmoid, or ``[..., L, F, 2]`` (absent, present) after a softmax.
        features: the model's names for the F channels. No feature has to be among them.
        label_config: gives the ids. Introns and splice sites are ignored where it has none for them.
        threshold: one for all features, one for each channel, or a dict by feature, with 0.5 for those left out.
        roles: the features to use, in order of precedence, and what each is: ``"exon"``, ``"cds"``, ``"intron"``,
            ``"five_prime_utr"``, ``"three_prime_utr"``, ``"utr"``, ``"splice_donor"``, ``"splice_acceptor"`` or
            ``"background"``. By default, those named as by SegmentNT, NTv3 or like a role other than background are
            used, in the order splice sites, CDS, UTRs, exon, intron.

    >>> config = LabelConfig(background_label=0, exon_label=1, intron_label=2)
    >>> present = torch.tensor([[0.1, 0.2], [0.6, 0.4], [0.8, 0.1]])
    >>> multilabel_track(present, ["intron", "exon"], config, threshold={"exon": 0.3})
    tensor([0, 1, 2])
    >>> multilabel_track(present, ["gap", "coding"], config, threshold=0.3, roles={"gap": "intron", "coding": "exon"})
    tensor([0, 2, 2])
    """
    features = validate_feature_names(features)
    present = extract_presence_probabilities(probabilities, len(features))
    feature_roles = resolve_feature_roles(features, roles, FEATURE_ROLES)
    if not (labels := _assign_feature_labels(feature_roles, label_config)):
        raise ValueError(
            f"none of the features {features} has a role with ids in the LabelConfig; specify their roles, as in "
            f"roles={{{features[0]!r}: 'exon'}}"
        )
    unknown_features = [feature for feature in features if feature not in feature_roles]
    if roles is None and unknown_features and not {"exon", "cds"} & set(feature_roles.values()):
        raise ValueError(
            f"no feature is known as exon or CDS, and {unknown_features} would be ignored; name those to use, as in "
            f"roles={ {unknown_features[0]: 'exon', **feature_roles} }"
        )
    return _build_label_track(present, features, labels, _expand_thresholds(threshold, features), label_config)


def segmentnt_track(
    probabilities: Tensor,
    features: Sequence[str],
    label_config: LabelConfig,
    *,
    threshold: float = 0.5,
    precedence: Sequence[str] = ("splice_donor", "splice_acceptor", "5UTR", "3UTR", "exon", "intron"),
) -> Tensor:
    """Apply `multilabel_track` to SegmentNT's features. It requires all that `label_config` has a role for.

    Args:
        probabilities: ``[..., L, F, 2]`` (absent, present) after a softmax, or ``[..., L, F]`` (present).
        features: the model's ``config.features``, which names the F channels.
        precedence: each base takes the first of these that is above ``threshold``.

    >>> config = LabelConfig(background_label=0, exon_label=1, intron_label=2)
    >>> present = torch.tensor([[0.1, 0.2, 0.9], [0.6, 0.7, 0.9], [0.8, 0.3, 0.9]])
    >>> segmentnt_track(present, ["intron", "exon", "lncRNA"], config, precedence=["exon", "intron"])
    tensor([0, 1, 2])
    """
    features = list(features)
    present = extract_presence_probabilities(probabilities, len(features))
    for feature in precedence:
        check_choice("each feature of precedence", feature, _SEGMENTNT_ROLES)
    labels = _assign_feature_labels({feature: _SEGMENTNT_ROLES[feature] for feature in precedence}, label_config)
    if missing_features := [feature for feature in labels if feature not in features]:
        raise ValueError(
            f"features lacks {missing_features[-1]!r}; pass the model's config.features, or use multilabel_track"
        )
    return _build_label_track(present, features, labels, _expand_thresholds(threshold, features), label_config)


def validate_feature_names(features: Sequence[str]) -> list[str]:
    """Return `features` as a list, or raise a ValueError if it repeats a name."""
    features = [features] if isinstance(features, str) else list(features)
    if len(set(features)) < len(features):
        raise ValueError(f"features must have a name of its own for each channel, not {features}")
    return features


def extract_presence_probabilities(probabilities: Tensor, feature_count: int) -> Tensor:
    """Validate `probabilities`, and return the probability that each feature is present, ``[..., L, F]``."""
    if not isinstance(probabilities, Tensor):
        raise ValueError(f"probabilities must be a tensor, not {type(probabilities).__name__}; see torch.as_tensor")
    shape = list(probabilities.shape)
    if len(shape) > 2 and shape[-2:] == [feature_count, 2]:
        probabilities = probabilities[..., 1]
    elif len(shape) < 2 or shape[-1] != feature_count or not feature_count:
        raise ValueError(
            f"probabilities has the shape {shape}, but must end in [L, F, 2] or [L, F], F = {feature_count}"
        )
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise ValueError(
            "probabilities holds NaN or values outside 0 to 1; for logits, pass logits.softmax(-1) where they end in "
            "[L, F, 2], and logits.sigmoid() where they end in [L, F]"
        )
    return probabilities


def resolve_feature_roles[R: str](
    features: list[str], roles: Mapping[str, R] | None, choices: Sequence[R]
) -> Mapping[str, R]:
    """Return the role of each used feature, which is one of `choices`.

    That is `roles` after validation. If it is None, it is the `features` with known names, in the order of `choices`.
    """
    if roles is None:
        names = {feature: str(feature).lower() for feature in features}
        return {
            feature: role
            for role in choices
            for feature, name in names.items()
            if role != "background" and _ROLES_BY_ALIAS.get(name, name) == role
        }
    if not isinstance(roles, Mapping):
        raise ValueError(f"roles must be a dict from features to roles, not {type(roles).__name__}")
    for feature, role in roles.items():
        check_choice("each key of roles", feature, features)
        check_choice(f"roles[{feature!r}]", role, choices)
    return roles


def _assign_feature_labels(roles: Mapping[str, FeatureRole], config: LabelConfig) -> dict[str, int]:
    """Return the label id in `config` of each feature that has one, in the order of `roles`."""
    labels = {}
    for feature, role in roles.items():
        # If the model has a CDS feature, the remainder of an exon is non-coding.
        candidates = _CANDIDATE_ROLES["utr" if role == "exon" and "cds" in roles.values() else role]
        if available := [candidate for candidate in candidates if get_role_ids(config, candidate)]:
            labels[feature] = get_unmarked_label(config, available[0])
    return labels


def _expand_thresholds(threshold: Any, features: list[str]) -> list[float]:
    """Validate `threshold`, and return one value for each of `features`."""
    if isinstance(threshold, Mapping):
        for feature in threshold:
            check_choice("each key of threshold", feature, features)
        threshold = [threshold.get(feature, _DEFAULT_THRESHOLD) for feature in features]
    try:
        values = torch.as_tensor(threshold, dtype=torch.float64, device="cpu").expand(len(features))
    except (TypeError, ValueError, RuntimeError) as error:
        expected = f"a number, {len(features)} numbers or a dict by feature"
        raise ValueError(f"threshold must be {expected}, not {threshold!r}") from error
    for feature, value in zip(features, values.tolist(), strict=True):
        if not 0 <= value < 1:
            raise ValueError(f"threshold must be a probability below 1, not {value} for {feature!r}")
    return values.tolist()


def _build_label_track(
    present: Tensor, features: list[str], labels: dict[str, int], thresholds: list[float], config: LabelConfig
) -> Tensor:
    """Return ``[..., L]``: the first of `labels` whose channel of `present` is above its threshold, else background."""
    track = torch.full_like(present[..., 0], get_role_ids(config, Role.NONCODING)[0], dtype=torch.int64)
    for feature, label in reversed(labels.items()):
        channel = features.index(feature)
        track.masked_fill_(present[..., channel] > thresholds[channel], label)
    return track
