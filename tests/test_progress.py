"""The progress bars of scoring, resampling and drawing."""

import io
import itertools
import re
import sys
import types

import pytest

from gtbench_torch import Annotation, compare, evaluate, simulate, table, write_html

TRACK = simulate.simulate_genome(30_000, seed=3)


def score_annotation():
    annotation = Annotation.from_labels(TRACK, simulate.CONFIG, sequence="chr1")
    return evaluate(annotation, annotation, metrics=["GENE_MATCH"])


@pytest.mark.parametrize(
    ("call", "expected_bars"),
    [
        (lambda report, path: score_annotation(), {"scoring"}),
        (lambda report, path: compare(report, report, "locus_f1"), {"resampling"}),
        (lambda report, path: compare(report, report, "gene_wrong_ends_rate"), {"resampling"}),
        (lambda report, path: table({"method": report}), {"computing intervals", "resampling"}),
        (write_html, {"drawing", "rendering", "computing intervals", "resampling"}),
    ],
    ids=["evaluate", "compare", "compare outcomes", "table", "write_html"],
)
@pytest.mark.parametrize(("is_terminal", "is_slow"), [(True, True), (True, False), (False, True)])
def test_slow_calls_show_bars_on_a_terminal(monkeypatch, capsys, tmp_path, call, expected_bars, is_terminal, is_slow):
    report = score_annotation()
    monkeypatch.setattr("tqdm.std.time", itertools.count(0, 60 * is_slow).__next__)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    call(report, tmp_path / "report.html")
    stderr = capsys.readouterr().err
    assert set(re.findall(r"\r([a-z ]+): +\d+%", stderr)) == (expected_bars if is_terminal and is_slow else set())
    assert bool(stderr) == (is_terminal and is_slow)


@pytest.mark.parametrize("kind", ["none", "adapter", "closed"])
def test_stderr_need_not_be_an_open_file(monkeypatch, kind):
    (closed := io.StringIO()).close()
    streams = {"none": None, "adapter": types.SimpleNamespace(write=len, flush=list), "closed": closed}
    monkeypatch.setattr(sys, "stderr", streams[kind])
    assert compare(score_annotation(), score_annotation(), "locus_f1").difference == 0
