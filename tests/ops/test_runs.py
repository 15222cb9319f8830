"""The functions on runs, and that no other package depends on a run's bit layout."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import gtbench_torch
from gtbench_torch._ops import runs as _runs


@pytest.mark.parametrize("convert", [int, np.int64, np.array, torch.tensor])
def test_a_run_is_packed_as_saved_reports_hold_it(convert):
    run = _runs.pack_run(convert(2**40), _runs.make_pair_code(convert(9), convert(3)))
    assert run == 2**48 + 0x93
    assert (_runs.get_run_start(run), _runs.get_target_code(run), _runs.get_pred_code(run)) == (2**40, 9, 3)
    assert _runs.shift_runs(run, convert(-(2**40) + 1)) == 0x193
    assert (
        _runs.make_masked_run(convert(2**40))
        < run
        < _runs.make_wildcard_run(convert(2**40))
        < _runs.make_masked_run(convert(2**40 + 1))
    )


def test_only_the_runs_package_names_the_bit_layout():
    package = Path(gtbench_torch.__file__).parent
    matching_paths = [path for path in package.rglob("*.py") if re.search(r"(CODE|ROLE)_(BITS|MASK)", path.read_text())]
    assert {path.parent for path in matching_paths} == {package / "_ops/runs"}
