"""Sequence names: validate those that a user passes, and match those that two files spell differently."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from .._errors import Option, make_value_error


def match_similar_names(names: list[str], candidates: list[str]) -> dict[str, str]:
    """Map each of `names` to the similar one of `candidates`, if there is one.

    Similar names differ only in case, a ``chr``, leading zeros, or a version suffix that one of the two lacks.

    >>> match_similar_names(["1", "MT", "scaffold7"], ["chr01", "chrM"])
    {'1': 'chr01', 'MT': 'chrM'}
    >>> match_similar_names(["ZZ0001", "ZZ0002.3", "contig1.1", "contig2"], ["ZZ0001.1", "ZZ0002", "contig1.2"])
    {'ZZ0001': 'ZZ0001.1', 'ZZ0002.3': 'ZZ0002'}
    """

    def get_stem(name: str) -> str:
        return re.sub(r"^(chromosome|chr)?[_-]?0*", "", name.lower()).replace("mt", "m")

    candidate_by_stem = {get_stem(name): name for name in candidates}
    name_by_stem = {get_stem(name): name for name in names}
    pairs = {name: candidate_by_stem[get_stem(name)] for name in names if get_stem(name) in candidate_by_stem}
    versions = _match_versioned_names(candidate_by_stem, name_by_stem) | {
        new: old for old, new in _match_versioned_names(name_by_stem, candidate_by_stem).items()
    }
    return {name: pairs.get(name) or versions[name] for name in names if name in pairs or name in versions}


def _match_versioned_names(versioned: dict[str, str], unversioned: dict[str, str]) -> dict[str, str]:
    """Map each name in `unversioned` to the only one in `versioned` that adds a version suffix to it.

    Both are dicts of names by stem. Several suffixes for one stem denote parts, not versions, and give no match.
    """
    matches = defaultdict(list)
    for stem, name in versioned.items():
        if stem not in unversioned and (match := re.fullmatch(r"(.+)\.\d+", stem)):
            matches[match[1]].append(name)
    return {
        unversioned[stem]: names[0]
        for stem, names in matches.items()
        if len(names) == 1 and stem in unversioned and stem not in versioned
    }


def parse_sequence_names(sequences: Iterable[str] | str) -> list[str]:
    """Return the argument `sequences`, which may be a single name, as a non-empty list of distinct names."""
    names = [sequences] if isinstance(sequences, str) else [str(name) for name in sequences]
    if not names or len(set(names)) < len(names):
        raise make_value_error("{sequences} must name at least one sequence, and each once")
    return names


def check_known_names(names: Iterable[str], known_names: list[str], source: str, argument: str = "sequences") -> None:
    """Raise a ValueError if any of `names`, from the user's `argument`, is not among the `known_names` of `source`."""
    if unknown_names := sorted(set(names) - set(known_names)):
        similar_name = match_similar_names(unknown_names[:1], known_names).get(unknown_names[0])
        hint = (
            f"did you mean {similar_name!r}?"
            if similar_name
            else f"its names look like {', '.join(map(repr, known_names[:3]))}"
        )
        raise make_value_error(
            "{} holds {!r}, which is not in {}; {}", Option(argument), unknown_names[0], source, hint
        )
