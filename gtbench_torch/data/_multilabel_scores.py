"""Class scores for a decoder, from an independent probability for each feature.

A labelling sets each feature to present or absent at each base, so its log-likelihood is the sum of ``log(p)`` over the
present features and of ``log(1 - p)`` over the absent ones. Up to a constant for each base, a class's score is
therefore the sum of ``logit(p)`` over the features that are present in it.

Each site has a class that the grammar requires only at the site's outer base, which a feature of any width covers. So
no probability is shifted, and a row may have either direction.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .._labels import UTR_ROLES, LabelConfig, Mark, Role
from ._multilabel import (
    FEATURE_ROLES,
    FeatureRole,
    extract_presence_probabilities,
    resolve_feature_roles,
    validate_feature_names,
)

ScoreRole = FeatureRole | Literal["start_codon", "stop_codon"]

#: The mark of each codon's class, and the phase that restricts it to the codon's outer base.
_CODON_CLASSES: dict[ScoreRole, tuple[Mark, int]] = {"start_codon": ("start", 0), "stop_codon": ("stop", 2)}
_SCORE_ROLES: tuple[ScoreRole, ...] = (*FEATURE_ROLES, *_CODON_CLASSES)
_SITE_ROLES = {"splice_donor", "splice_acceptor", *_CODON_CLASSES}
#: Probabilities are clamped to this distance from 0 and 1, the resolution of float32, so that all scores are finite.
_EPSILON = torch.finfo(torch.float32).eps
_MAX_SITE_WEIGHT = 10_000
_CDS_FEATURE_ROLES: tuple[ScoreRole, ...] = ("exon", "cds")
#: The log prior odds of a UTR against CDS, where no feature distinguishes them: an exon base is CDS with probability
#: 1/2, and each of the two UTRs with 1/4. With equal scores, a decoder would have no reason to prefer a long CDS.
_UTR_LOG_ODDS = math.log(1 / 2)
#: Summed over a UTR, that prior would outweigh a feature that locates one end of the CDS. With such a feature, only the
#: DNA's likelihood ratio per base is used: a CDS draws from 61 codons, and a UTR from 64.
_UTR_LOG_ODDS_WITH_CDS_END = math.log(61 / 64) / 3
_CDS_END_ROLES = {"five_prime_utr", "three_prime_utr", *_CODON_CLASSES}

#: A class's role, and the roles of the features that are present at its bases.
_Class = tuple[Role, tuple[ScoreRole, ...]]


def convert_multilabel_scores(
    probabilities: Tensor,
    features: Sequence[str],
    site_weight: float = 1.0,
    *,
    roles: Mapping[str, ScoreRole] | None = None,
) -> tuple[Tensor, LabelConfig]:
    """Return class scores ``[..., L, C]`` for a decoder, and their `LabelConfig`, from one probability per feature.

    The scores are float32 log-probabilities on the device of ``probabilities``, with the features taken as independent.
    The configuration always has CDS ids. It depends only on ``features`` and ``roles``, so an empty input gives it
    before the first batch.

    Args:
        probabilities: ``[..., L, F]`` after a sigmoid, or ``[..., L, F, 2]`` (absent, present) after a softmax.
        features: the model's names for the F channels: those that `multilabel_track` recognizes, ``"start_codon"`` and
            ``"stop_codon"``. Others are ignored. An exon or CDS feature is required. A splice feature may cover an
            intron's outer one or two bases, and a codon feature the codon's outer base or all three.
        site_weight: the factor of the splice and codon features' logits, from 0 to 10,000.
        roles: the features to use, and the role of each: as for `multilabel_track`, ``"start_codon"`` or
            ``"stop_codon"``. An exon feature includes UTRs; give it the role ``"cds"`` if it does not.

    >>> present = torch.tensor([[0.1, 0.2], [0.9, 0.3], [0.2, 0.8]])
    >>> scores, config = convert_multilabel_scores(present, ["cds", "intron"])
    >>> scores.argmax(-1), config
    (tensor([0, 1, 2]), LabelConfig(background_label=0, cds_label=1, intron_label=2))
    >>> convert_multilabel_scores(torch.empty(0, 4), ["exon", "intron", "5UTR", "3UTR"])[1].label_names
    ['NONCODING', 'FIVE_PRIME_UTR', 'CDS', 'THREE_PRIME_UTR', 'INTRON']
    """
    is_number = isinstance(site_weight, numbers.Real) and not isinstance(site_weight, bool)
    if not (is_number and 0 <= site_weight <= _MAX_SITE_WEIGHT):
        raise ValueError(f"site_weight must be a number from 0 to {_MAX_SITE_WEIGHT:,}, not {site_weight!r}")
    features = validate_feature_names(features)
    present = extract_presence_probabilities(probabilities, len(features))
    feature_roles = resolve_feature_roles(features, roles, _SCORE_ROLES)
    if not {"exon", "cds"} & set(feature_roles.values()):
        unused_feature = next((feature for feature in features if feature not in feature_roles), features[0])
        raise ValueError(
            f"none of the features {features} has the role 'exon' or 'cds', which a gene requires; specify their "
            f"roles, as in roles={ {**feature_roles, unused_feature: 'cds'} }"
        )

    logits: dict[ScoreRole, Tensor] = {}
    for role in dict.fromkeys(feature_roles.values()):
        channels = (present[..., features.index(name)].float() for name in feature_roles if feature_roles[name] == role)
        logits[role] = _compute_feature_logits(functools.reduce(torch.maximum, channels), role, float(site_weight))
    classes = _list_classes(logits.keys())
    zeros = present.new_zeros((), dtype=torch.float32).expand(present.shape[:-1])
    utr_log_odds = _UTR_LOG_ODDS_WITH_CDS_END if logits.keys() & _CDS_END_ROLES else _UTR_LOG_ODDS
    scores = []
    for class_role, present_roles in classes:
        terms = {role: logits[role] for role in present_roles if role in logits}
        score = functools.reduce(torch.add, terms.values()) if terms else zeros
        is_same_as_cds = terms.keys() == logits.keys() & _CDS_FEATURE_ROLES
        scores.append(score + utr_log_odds if class_role in UTR_ROLES and is_same_as_cds else score)
    # Normalized scores are never positive, so a decoder cannot mistake them for probabilities.
    return torch.stack(scores).log_softmax(0).movedim(0, -1).contiguous(), _build_label_config(classes)


def _compute_feature_logits(probabilities: Tensor, role: ScoreRole, site_weight: float) -> Tensor:
    """Return the term ``[..., L]`` that a feature of `role` adds to the score of each class in which it is present."""
    logits = probabilities.clamp(_EPSILON, 1 - _EPSILON).logit()
    if role == "background":
        # The feature is absent in genes, but need not cover all background, which therefore gains -log(1 - p).
        return softplus(logits)
    if role in _CODON_CLASSES:
        # The middle base of a three-base feature is not the codon's outer base. With a positive logit there, the best
        # ids would repeat one phase, which the input checks reject.
        is_positive = logits > 0
        logits[..., 1:-1].masked_fill_(is_positive[..., :-2] & is_positive[..., 1:-1] & is_positive[..., 2:], 0)
    return logits * site_weight if role in _SITE_ROLES else logits


def _list_classes(feature_roles: Collection[ScoreRole]) -> list[_Class]:
    """Return the classes for features with `feature_roles`, in the order of their ids."""

    def has_any_role(*roles: ScoreRole) -> bool:
        return any(role in feature_roles for role in roles)

    classes: list[_Class] = [
        (Role.NONCODING, ("background",)),
        (Role.CDS, _CDS_FEATURE_ROLES),
        (Role.INTRON, ("intron",)),  # without that feature, the sites and the reading frame locate the introns
    ]
    utr_classes: list[_Class] = [(Role.UTR, ("exon", "utr"))]
    if has_any_role("five_prime_utr", "three_prime_utr"):
        utr_classes = [
            (Role.FIVE_PRIME_UTR, ("exon", "utr", "five_prime_utr")),
            (Role.THREE_PRIME_UTR, ("exon", "utr", "three_prime_utr")),
        ]
    classes += [(role, present_roles) for role, present_roles in utr_classes if has_any_role(*present_roles)]
    if has_any_role("splice_donor", "splice_acceptor"):  # a LabelConfig has both roles or neither
        classes += [
            (Role.SPLICE_DONOR, ("intron", "splice_donor")),
            (Role.SPLICE_ACCEPTOR, ("intron", "splice_acceptor")),
        ]
    return classes + [(Role.CDS, (*_CDS_FEATURE_ROLES, codon)) for codon in _CODON_CLASSES if codon in feature_roles]


def _build_label_config(classes: list[_Class]) -> LabelConfig:
    """Return the configuration whose ids are the indices of `classes`."""
    fields: dict[str, Any] = {"marks": {}, "phases": {}}
    for label, (role, present_roles) in enumerate(classes):
        fields.setdefault(role.value, []).append(label)
        if present_roles[-1] in _CODON_CLASSES:
            fields["marks"][label], fields["phases"][label] = _CODON_CLASSES[present_roles[-1]]
    return LabelConfig(**fields)
