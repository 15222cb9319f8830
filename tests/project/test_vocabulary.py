"""Identifiers use programmers' standard vocabulary."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
#: Words that are never the technical term, with what to write instead.
REPLACEMENTS = {
    "folder": "directory",
    "mend": "repair",
    "mended": "repaired",
    "ours": "left, or local",
    "own": "the element's noun",
    "scout": "basis_vector",
    "scouts": "basis_vectors",
    "slab": "partition",
    "theirs": "right, or remote",
    "wanted": "expected, or requested",
}
#: Stored pickles name this module and its class.
STORED_NAMES = {"own_families", "OwnGeneMatch"}


def find_nonstandard_names(source):
    """Return the variables, parameters, functions and classes of `source` that have a word of `REPLACEMENTS`."""
    names = {getattr(node, field, None) for node in ast.walk(ast.parse(source)) for field in ("id", "arg", "name")}
    return {
        name
        for name in filter(None, names - STORED_NAMES)
        if REPLACEMENTS.keys() & {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}
    }


def test_nonstandard_names_are_found():
    source = "class SlabCount:\n    def read(self, output_folder):\n        return [own for own in unknown]"
    assert find_nonstandard_names(source) == {"SlabCount", "output_folder", "own"}


@pytest.mark.parametrize("directory", ["gtbench_torch", "tests", "benchmarks", "examples"])
def test_identifiers_have_no_nonstandard_word(directory):
    paths = sorted((ROOT / directory).rglob("*.py"))
    names_by_path = {str(path): names for path in paths if (names := find_nonstandard_names(path.read_bytes()))}
    assert paths
    assert names_by_path == {}, f"use these terms: {REPLACEMENTS}"
