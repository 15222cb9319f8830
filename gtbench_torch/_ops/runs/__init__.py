"""The table of runs, which every operation reads or writes. Only this package depends on a run's bit layout.

A run is a maximal interval of one row in which neither track changes its role, stored as one int64:
`start << 8 | target_code << 4 | pred_code`. So runs sort by their start. Saved reports hold runs in this form.

Rows are concatenated on one global axis, each in its reading direction. With two strands in a track, row r becomes rows
2r and 2r + 1. Code 0 marks a masked run: positions that are not scored. Every row ends in a separator run, a masked run
of length 0, so no count needs the row boundaries.

The functions accept ints, NumPy arrays, tensors and columns. Those that read a code also accept a bare code.

>>> run = pack_run(100, make_pair_code(2, 3))
>>> get_run_start(shift_runs(run, 5)), get_target_code(run), get_pred_code(run)
(105, 2, 3)
>>> is_masked_run(run), is_masked_run(make_masked_run(100))
(False, True)
"""

from typing import Any

import numpy as np

CODE_BITS = 8
CODE_MASK = 255
ROLE_BITS = 4
ROLE_MASK = 15


def get_run_start(run: Any) -> Any:
    return run >> CODE_BITS


def get_run_code(run: Any) -> Any:
    """Return the pair code of `run`: the roles of both tracks in one byte."""
    return run & CODE_MASK


def get_target_code(run: Any) -> Any:
    return run >> ROLE_BITS & ROLE_MASK


def get_pred_code(run: Any) -> Any:
    return run & ROLE_MASK


def is_masked_run(run: Any) -> Any:
    return run & CODE_MASK == 0


def is_scored(run: Any) -> Any:
    return run & CODE_MASK != 0


def make_pair_code(target: Any = ROLE_MASK, pred: Any = ROLE_MASK) -> Any:
    """Pack the role codes `target` and `pred`. An omitted role is a wildcard, which an AND with a code fills in."""
    return target << ROLE_BITS | pred


def pack_run(start: Any, code: Any) -> Any:
    return start << CODE_BITS | code


def make_masked_run(start: Any) -> Any:
    """Return a masked run at `start`, which sorts before every other run with this start."""
    return start << CODE_BITS


def make_wildcard_run(start: Any) -> Any:
    """Return a run at `start` with wildcards for both roles, which sorts after every other run with this start."""
    return start << CODE_BITS | CODE_MASK


def shift_runs(run: Any, offset: Any) -> Any:
    """Return `run` with `offset` added to its start."""
    return run + (offset << CODE_BITS)


def shift_run_groups(runs: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return `runs` with the first `sizes[0]` shifted by `offsets[0]`, the next `sizes[1]` by `offsets[1]`, etc."""
    return np.repeat(offsets << CODE_BITS, sizes) + runs


def merge_track_runs(
    target: tuple[np.ndarray, ...], pred: tuple[np.ndarray, ...], masked_runs: np.ndarray
) -> np.ndarray:
    """Merge the runs of the tracks `target` and `pred`, and insert the packed `masked_runs`.

    Each track is a pair of ascending starts and role codes, on the same global axis as `masked_runs`. Both tracks start
    a run at the start of each sequence, and elsewhere only where their role changes.

    >>> runs = merge_track_runs(np.array([[0, 4], [1, 2]]), np.array([[0, 3], [1, 2]]), np.array([make_masked_run(6)]))
    >>> get_run_start(runs).tolist(), get_target_code(runs).tolist(), get_pred_code(runs).tolist()
    ([0, 3, 4, 6], [1, 1, 2, 0], [1, 2, 2, 0])
    """
    # Each change carries the bits that it flips, so a running XOR gives both roles.
    changes = []
    for (starts, codes), shift in ((target, ROLE_BITS), (pred, 0)):
        flipped_bits = codes.astype(np.uint8) << shift
        flipped_bits[1:] ^= flipped_bits[:-1].copy()
        changes.append(pack_run(starts, flipped_bits))
    merged = np.sort(np.concatenate(changes), kind="stable")  # which merges two sorted arrays in one pass
    starts = get_run_start(merged)
    last_indices = np.flatnonzero(np.append(starts[1:] != starts[:-1], len(starts) > 0))
    runs = pack_run(starts.take(last_indices), np.bitwise_xor.accumulate(merged.astype(np.uint8)).take(last_indices))
    return np.insert(runs, runs.searchsorted(masked_runs), masked_runs)
