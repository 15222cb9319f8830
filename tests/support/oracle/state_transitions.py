"""What the prediction does at each step from one position to the next."""

from .tracks import EXONIC, find_runs


def score(sequences, scheme, **_options):
    roles = scheme.roles
    failures, late, premature, spurious = (
        {role: [[0] * len(roles) for _ in roles] for role in roles} for _ in range(4)
    )
    stable = dict.fromkeys(roles, 0)

    def add(matrices, role, row, column):
        matrices[role][roles.index(row)][roles.index(column)] += 1

    for tracks in sequences:
        gt, pred = ([role if role not in EXONIC - scheme.scope else "NONCODING" for role in track] for track in tracks)
        for role, start, end in find_runs(gt):
            before = gt[start - 1] if start > 0 else None
            after = gt[end] if end < len(gt) else None

            stable[role] += end - 1 - start
            changes = [i for i in range(start, end - 1) if pred[i] != pred[i + 1]]
            for i in changes:
                step = pred[i], pred[i + 1]
                if i == changes[0] and step == (before, role):
                    add(late, role, *step)
                elif i == changes[-1] and step == (role, after):
                    add(premature, role, *step)
                else:
                    add(spurious, role, *step)

            if after is not None:
                if pred[end - 1] == role:
                    add(failures, role, after, pred[end])
                elif pred[end - 1] != pred[end]:
                    add(spurious, role, pred[end - 1], pred[end])

    false = {"late_catchup": late, "premature": premature, "spurious": spurious, "stable_position_counts": stable}
    return {"transition_failures": failures, "false_transitions": false}
