"""Count all of a target's role transitions by kind. The counters hold only their sum."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._engine.records import RUNS
from .._labels import EXONIC_ROLES, Role, get_roles, get_scope_roles
from .._ops.runs import get_run_start, get_target_code
from ._methods import Method, align_counter_to_roles


def count_true_transitions(method: Method, roles: Sequence[str]) -> np.ndarray | None:
    """Return the number of transitions ``[from, to]`` between `roles` in the target of `method`.

    Returns None if the report has no records, or if they are not the tracks that the counters describe.
    """
    report = method.report
    if report.records is None or report.layout.settings.infer_introns:
        return None
    config = report.label_config
    # As in the counters, an exonic role outside the evaluation scope is noncoding.
    outside_roles = set(EXONIC_ROLES) - set(get_scope_roles(config))
    role_indices = np.array(
        [roles.index((Role.NONCODING if role in outside_roles else role).name) for role in get_roles(config)]
    )
    packed = report.get_record_table(RUNS)["packed"]
    run_roles = role_indices[get_target_code(packed) - 1]
    # A run that starts at 0 opens a sequence.
    is_transition = (np.diff(run_roles) != 0) & (get_run_start(packed)[1:] != 0)
    kinds = (run_roles[:-1] * len(roles) + run_roles[1:])[is_transition]
    totals = np.bincount(kinds, minlength=len(roles) ** 2).reshape(len(roles), len(roles))
    kept_counts = align_counter_to_roles(method, "failures", roles).sum(-1)
    return totals if totals.sum() == method.counts["changes"] and (totals >= kept_counts).all() else None
