"""Each warning has a class by which users can filter it."""

import ast
import warnings
from pathlib import Path

import pytest
import torch

import gtbench_torch
from gtbench_torch import Annotation, AnnotationWarning, DiagnosticWarning, GeneMatch, GtbenchWarning, simulate


def test_every_warning_of_the_package_has_a_category():
    paths = Path(gtbench_torch.__file__).parent.rglob("*.py")
    calls = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Call)]
    categories = {ast.unparse(call.args[-1]) for call in calls if ast.unparse(call.func) == "warnings.warn"}
    assert categories == {category.__name__ for category in GtbenchWarning.__subclasses__()}


def test_filter_of_one_category_leaves_the_others():
    metric = GeneMatch(simulate.CONFIG)
    metric.update(torch.zeros(9, dtype=torch.int64), torch.zeros(9, dtype=torch.int64))
    annotation = Annotation.from_labels([0, 1, 0], simulate.CONFIG)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", AnnotationWarning)
        annotation.renamed({"unknown": "chr1"})
        with pytest.raises(DiagnosticWarning, match="no exon"):
            metric.compute()
