"""Greedy one-to-one matching as scans, with no sort and no loop.

In left-to-right order the pairs of one interval are neighbours: a *group*. A pair is accepted exactly
when no accepted pair of higher priority shares an interval with it on the left, nor on the right, and
each side can be settled alone.
"""

from __future__ import annotations

from .._ops.count.columns import Column, where
from .intervals import Overlaps

_WEIGHT_BITS = 31


def greedy_match(pairs: Overlaps, weight: Column) -> Column:
    """Flag the `pairs` accepted in order of decreasing `weight`, leftmost first. Pairs of weight 0 are excluded."""
    # A pair shares at most one interval with its neighbour; in the other it is itself the outermost.
    leftmost = pairs.of_gt.first[pairs.gt].min(pairs.of_pred.first[pairs.pred])
    rightmost = pairs.of_gt.last[pairs.gt].max(pairs.of_pred.last[pairs.pred])
    mirrored_head = pairs.table.index.flip()[rightmost].flip()
    left = _is_unblocked_from_left(leftmost, weight, earlier_wins_ties=True)
    right = _is_unblocked_from_left(mirrored_head, weight.flip(), earlier_wins_ties=False).flip()
    return left & right & (weight > 0)


def _is_unblocked_from_left(head: Column, weight: Column, earlier_wins_ties: bool) -> Column:
    """Flag the pairs that no accepted pair on their left blocks.

    `head` is the first pair of the group that a pair shares with its predecessor, or else the pair itself.
    """

    def outranks(earlier: Column, later: Column) -> Column:
        return earlier >= later if earlier_wins_ties else earlier > later

    index = head.table.index
    linked = head < index
    # With the head in the high bits, one running maximum serves all groups.
    key = head << _WEIGHT_BITS | weight * linked
    unblocked = ~(linked & outranks(key.cummax().previous(), key))
    depends = linked & unblocked & outranks(weight[head], weight)

    # Each head that depends on the head before it is that one's negation, so its value follows from
    # the last head that depends on nothing, and the parity of the distance to it.
    is_head = head.next() == index
    parity = is_head.cumsum() & 1
    anchor = (((index << 1) + (parity ^ unblocked)) * (is_head > depends)).cummax()
    return where(depends, ((anchor ^ parity) & 1)[head] == 0, unblocked)
