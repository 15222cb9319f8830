"""``gtbench report``, and ``--save``, which writes its input."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from commands import run_gtbench

from gtbench_torch import Report, evaluate, plots
from gtbench_torch.simulate import CONFIG

GENE = [0] * 5 + [1] * 9 + [2] * 6 + [1] * 9 + [0] * 5
LONG_END = [0] * 5 + [1] * 9 + [2] * 6 + [1] * 12 + [0] * 2
SCORE_ARRAYS = "score --target truth.npz --labels background=0,exon=1,intron=2 --backend torch"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "plot_all", lambda reports: {})  # slow, and tested with the other figures
    np.savez("truth.npz", a=GENE, b=GENE)
    np.savez("mine.npz", a=LONG_END, b=LONG_END)
    for name, end in [("truth.gff3", 39), ("mine.gff3", 42)]:
        genes = [(1, 9), (31, end)]
        Path(name).write_text("".join(f"chr1\t.\tCDS\t{a}\t{b}\t.\t+\t0\tParent=g{a}\n" for a, b in genes))
    evaluate([GENE], [GENE], CONFIG, backend="torch").save("one.json")


@pytest.fixture
def run_failing(capsys):
    """Runs a command that must be rejected without changing a file, and returns its one line."""

    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def run_failing(command):
        before = read_files()
        status = run_gtbench(command)
        out, err = capsys.readouterr()
        assert (status, out, err.count("\n")) == (2, "", 1), err
        assert read_files() == before
        return err

    return run_failing


@pytest.mark.parametrize(
    ("command", "expected_flag"),
    [
        (f"{SCORE_ARRAYS} --pred v1.2=mine.npz truth.npz", "--terminal-tolerance=3"),
        ("score --target truth.gff3 --pred v1.2=mine.gff3 truth.gff3", "--genome"),
    ],
    ids=["arrays", "annotations"],
)
def test_saved_reports_give_the_output_and_the_page_of_score(command, expected_flag, capsys):
    assert run_gtbench(f"{command} --save saved --html score.html --json score.json") == 0
    score_output = capsys.readouterr().out
    assert run_gtbench("report saved/v1.2.json.gz saved/truth.json.gz --html report.html") == 0
    out, err = capsys.readouterr()
    assert (f"{out}Back end: torch on cpu\n", err) == (score_output, "")
    page = Path("report.html").read_text("utf-8")
    assert page == Path("score.html").read_text("utf-8")
    assert expected_flag in out and expected_flag in page
    assert Report.load("saved/v1.2.json.gz").scalars == json.loads(Path("score.json").read_text())["v1.2"]["scalars"]


def test_a_printed_score_that_is_not_comparable_has_a_footnote(capsys):
    Path("short.gff3").write_text("##sequence-region chr1 1 100\n" + Path("mine.gff3").read_text())
    Path("long.gff3").write_text("##sequence-region chr1 1 200\n" + Path("mine.gff3").read_text())
    assert run_gtbench("score --target truth.gff3 --pred short.gff3 long.gff3 --metrics state_transitions") == 0
    assert "spurious_per_kb" in capsys.readouterr().out.partition("different meanings: ")[2].partition("\n")[0]


def test_methods_are_named_and_no_file_is_written_without_html(capsys):
    before = set(os.listdir())
    assert run_gtbench("report one.json 'b\x1b[2J=one.json'") == 0
    assert capsys.readouterr().out.splitlines()[0].split() == ["one", "of", r"b\x1b[2J", "of"]
    assert set(os.listdir()) == before


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("", "required: [NAME=]FILE"),
        ("absent.json", "absent.json: cannot read it: No such file"),
        ("here=.", ".: cannot read it"),
        ("=one.json", "is not FILE or NAME=FILE"),
        ("one.json one=two.json", "both named 'one'"),
        ("mine.npz", "mine.npz is damaged, or is not JSON"),
        ("results.json", "results.json was not written by Report.save"),
        ("one.json --html ./one.json", "one.json: is also an input"),
        ("one.json --html absent/out.html", "absent/out.html: cannot write it"),
        ("one.json two.json", "'one' and 'two' are on different sequences"),
        ("one.json two.json --html out.html", "'one' and 'two' are on different sequences"),
    ],
)
def test_invalid_arguments_are_rejected(run_failing, arguments, expected_text):
    report = evaluate([GENE] * 2, [GENE] * 2, CONFIG, backend="torch")
    report.save("two.json")
    Path("results.json").write_text(json.dumps({"mine": report.to_dict()}))
    assert expected_text in run_failing(f"report {arguments}")


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ("--pred mine.npz --save one.json", "one.json: is not a directory"),
        ("--pred mine.npz --save absent/saved", "absent/saved: cannot write it"),
        ("--pred mine.npz --save out --html out", "named by both --html and --save"),
        ("--pred mine.npz --save . --json mine.json.gz", "named by both --json and --save for 'mine'"),
        ("--pred linked=mine.npz --save .", "linked.json.gz: is also an input"),
        ("--pred ../mine=mine.npz --save saved", "'../mine' is not a valid file name"),
        (f"--pred {'x' * 250}=mine.npz --save saved", "is not a valid file name"),
        ("--pred mine.npz MINE=truth.npz --save saved", "only in case"),
    ],
)
def test_an_unusable_save_path_is_rejected_before_scoring(run_failing, monkeypatch, flags, expected_text):
    monkeypatch.setattr("gtbench_torch._cli.scoreboard.evaluate", None)
    os.symlink("mine.npz", "linked.json.gz")
    assert expected_text in run_failing(f"{SCORE_ARRAYS} {flags}")
