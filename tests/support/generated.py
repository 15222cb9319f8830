"""Seeded label tracks that reach every branch of the metrics."""

import random
from typing import NamedTuple

from oracle.tracks import EXONIC, Scheme, find_runs

_SPLICED = {"intron_label": 2, "splice_donor_label": 1, "splice_acceptor_label": 3}
_UTRS = {"background_label": 6, "five_prime_utr_label": 4, "cds_label": 0, "three_prime_utr_label": 5, **_SPLICED}
_SHARED_ROLES = {"background_label": [0, 7], "utr_label": 1, "cds_label": [2, 3, 4], "intron_label": [5, 6]}
LABEL_CONFIGS = {
    "plain": {"background_label": 0, "exon_label": 1, "intron_label": 2},
    "spliced": {"background_label": 4, "exon_label": 0, **_SPLICED},
    "utr": _UTRS,
    "utr, cds scope": {**_UTRS, "evaluation_scope": "cds"},
    "shared roles": _SHARED_ROLES,
    "shared roles, cds scope": {**_SHARED_ROLES, "evaluation_scope": "cds"},
}
IGNORE_INDEX = 100  # every dtype can hold it


class Rows(NamedTuple):
    """Lists of equally long rows. Positions that are not scored hold ids with no role."""

    preds: list[list[int]]
    target: list[list[int]]
    mask: list[list[bool]]


def generate_noise_track(rng, roles, length):
    max_run_length = rng.choice([1, 2, 6])
    track = []
    while len(track) < length:
        track += [rng.choice(roles)] * rng.randint(1, max_run_length)
    return track[:length]


def generate_gene_track(rng, roles, length):
    """Return a track of `length` roles with well-formed genes, truncated at the end of the row."""

    def draw_run(role, min_length=1, max_length=5):
        return [role] * rng.randint(min_length, max_length) if role in roles else []

    track = draw_run("NONCODING", 0)
    while len(track) < length:
        track += draw_run("FIVE_PRIME_UTR", 0, 2) + draw_run("UTR", 0, 2)
        for exon in range(rng.randint(1, 4)):
            if exon:
                track += draw_run("SPLICE_DONOR", 1, 2) + draw_run("INTRON", "SPLICE_DONOR" not in roles)
                track += draw_run("SPLICE_ACCEPTOR", 1, 2)
            track += draw_run("EXON") + draw_run("CDS")
        track += draw_run("THREE_PRIME_UTR", 0, 2) + draw_run("UTR", 0, 2) + draw_run("NONCODING", 1, length)
    return track[:length]


def perturb_track(rng, roles, track):
    """Return a copy of `track` with a few boundaries moved, runs replaced, or short runs inserted."""
    track = list(track)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
        role, start, end = rng.choice(find_runs(track))
        edit = rng.choice(["grow left", "grow right", "replace", "drop", "insert"])
        if edit == "grow left":
            start = max(start - rng.randint(1, 3), 0)
        elif edit == "grow right":
            end = min(end + rng.randint(1, 3), len(track))
        elif edit == "insert":
            start = rng.randrange(start, end)
            end = min(start + rng.randint(1, 2), end)
        if not edit.startswith("grow"):
            role = "NONCODING" if edit == "drop" else rng.choice(roles)
        track[start:end] = [role] * (end - start)
    return track


def build_overlap_chain(overlaps, exon="EXON"):
    """Return two tracks whose sections form one chain with `overlaps`; consecutive pairs share a section."""
    tracks = [], []
    for step, overlap in enumerate(overlaps):
        tracks[step % 2].extend([exon] * overlap + ["NONCODING"])
        tracks[1 - step % 2].extend([exon] * (overlap + 1))
    return tracks


def generate_role_tracks(rng, roles, length):
    kind = rng.choice(["edits"] * 5 + ["unrelated", "noise", "edited noise", "staircase", "nothing"])
    if kind == "staircase":
        overlaps = [rng.randint(1, 3) for _ in range(length)]
        tracks = [track[:length] for track in build_overlap_chain(overlaps, "EXON" if "EXON" in roles else "CDS")]
        return rng.sample(tracks, 2)
    target = (generate_noise_track if "noise" in kind else generate_gene_track)(rng, roles, length)
    if kind == "nothing":
        return rng.sample([target, [rng.choice([role for role in roles if role not in EXONIC])] * length], 2)
    if "edit" in kind:
        return perturb_track(rng, roles, target), target
    return (generate_noise_track if kind == "noise" else generate_gene_track)(rng, roles, length), target


def generate_label_rows(seed, label_config, rows, length, has_masked_runs=True):
    """Return `rows` random rows of `length` label ids, optionally with masked and ignored intervals."""
    rng = random.Random(seed)
    scheme = Scheme(label_config)
    ids = {role: [label for label in scheme.role_of if scheme.role_of[label] == role] for role in scheme.roles}
    batch = Rows([], [], [])
    for _ in range(rows):
        preds, target = (
            [rng.choice(ids[role]) for role in track] for track in generate_role_tracks(rng, scheme.roles, length)
        )
        mask = [True] * length
        for _ in range(rng.choice([0, 0, 0, 1, 3]) if has_masked_runs else 0):
            start = rng.randrange(length)
            masked = rng.random() < 0.5
            for i in range(start, min(start + rng.choice([1, 1, 3, length]), length)):
                preds[i] = 99
                if masked:
                    mask[i] = False
                    target[i] = 98
                else:
                    target[i] = IGNORE_INDEX
        for track, row in zip(batch, (preds, target, mask), strict=True):
            track.append(row)
    return batch
