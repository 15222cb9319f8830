"""Agreement of role transitions between prediction and target."""

from __future__ import annotations

from typing import Any

from ..._labels import EXONIC_ROLES, Role, get_role_code, get_roles, get_scope_roles
from ..._ops.count.columns import Column, where
from ..._ops.runs import make_pair_code
from ..counters import Counters
from ..family import Family, Scores
from ..ratios import Counts, Ratio
from ..tables import Tables

FALSE_TRANSITIONS = ("late_catchup", "premature", "spurious")


class TransitionsFamily(Family):
    name = "STATE_TRANSITIONS"
    headline = ("on_site_transition_rate", "spurious_per_kb")

    def _merge_equal_runs(self, tables: Tables) -> tuple[Column, Column, Column]:
        """Return the GT code, predicted code and length of each run, after merging adjacent runs with equal codes."""
        outside = [
            role for role in get_roles(self.config) if role in EXONIC_ROLES and role not in get_scope_roles(self.config)
        ]
        gt, pred = (
            where(track.has(*outside), get_role_code(self.config, Role.NONCODING), track.code)
            if outside
            else track.code
            for track in (tables.gt, tables.pred)
        )
        if not outside and not tables.is_relabelled:
            return gt, pred, tables.length
        both = make_pair_code(gt, pred)
        run = (both != both.previous()).select().source
        return gt[run], pred[run], tables.start[run].next() - tables.start[run]

    def count(self, tables: Tables, counters: Counters) -> None:
        gt, pred, length = self._merge_equal_runs(tables)
        gt_before = gt.previous()
        pred_before = pred.previous()
        roles = len(get_roles(self.config))
        source, to, left, entered = ((code - 1, roles) for code in (gt_before, gt, pred_before, pred))

        # Each row is the step into a run. Where the GT stays, it is the prediction that changes.
        scored = gt != 0
        step = scored & (gt_before != 0)
        stays = step & (gt == gt_before)
        changes = step > stays
        is_aligned = changes & (pred_before == gt_before)
        counters.add("changes", changes)
        counters.add("on_site", is_aligned & (pred == gt))
        counters.add("failures", is_aligned, source, to, entered, coarse=True)
        counters.add("stable", (length - 1) * scored + stays, to, coarse=True)

        # A change is the first of its GT run if the run before it opens that run; the last likewise.
        late = stays & (pred == gt) & (pred_before == gt.previous(2))
        premature = stays & (pred_before == gt) & (pred == gt.next())
        spurious = (step & (pred != pred_before)) > (is_aligned | late | premature)
        for name, flag in zip(FALSE_TRANSITIONS, (late, premature, spurious), strict=True):
            counters.add(name, flag, source, left, entered, coarse=True)

    def scalars(self, counts: Counts) -> dict[str, Ratio]:
        stable = counts["stable"].sum(-1)
        rates = {
            f"{kind}_per_kb": Ratio(1000 * counts[kind].sum((-3, -2, -1)), stable, False) for kind in FALSE_TRANSITIONS
        }
        return {**rates, "on_site_transition_rate": Ratio(counts["on_site"], counts["changes"])}

    def results(self, scores: Scores) -> dict[str, Any]:
        def by_role(name: str) -> dict[str, Any]:
            return dict(zip(self.config.label_names, scores.counts[name].tolist(), strict=True))

        false_transitions = {kind: by_role(kind) for kind in FALSE_TRANSITIONS}
        return {
            "transition_failures": by_role("failures"),
            "false_transitions": {**false_transitions, "stable_position_counts": by_role("stable")},
        }
