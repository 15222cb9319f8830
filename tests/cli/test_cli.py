"""The command line, called in this process."""

import gzip
import io
import itertools
import json
import os
import pickle
import re
import shlex
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pages import read_page

from gtbench_torch import LabelConfig
from gtbench_torch._cli import main
from gtbench_torch._cli.options import parse_labels
from gtbench_torch._report import Report

TARGET = np.array([1, 1, 2, 2, 3, 3, 2, 2, 1, 1])
SHIFTED = np.array([1, 1, 2, 2, 3, 3, 2, 2, 2, 1])
LABELS = "--labels background=1,exon=2,intron=3"
SCORE = f"score --target truth.npz {LABELS} --backend torch"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("truth.npz", a=TARGET, b=TARGET[1:])
    np.savez("mine.npz", b=TARGET[1:], a=SHIFTED)


@pytest.fixture
def run(capsys):
    """Runs a command that must succeed, and returns its JSON, stdout and stderr."""

    def run(command):
        status = main([*shlex.split(command), "--json", "out.json"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(Path("out.json").read_text()), out, err

    return run


@pytest.fixture
def run_failing(capsys):
    """Runs a command that must be refused, and returns its one line."""

    def run_failing(command):
        before = set(Path().iterdir())
        status = main(shlex.split(command))
        out, err = capsys.readouterr()
        assert (status, out, err.count("\n")) == (2, "", 1), err
        assert set(Path().iterdir()) == before
        return err.removeprefix("gtbench: error: ")

    return run_failing


def get_perfect_hit_counts(result):
    counts = result["REGION_DISCOVERY"]["perfect_boundary_hit"]
    return counts["tp"], counts["fp"], counts["fn"]


def test_demo_goes_from_scores_to_the_table(run, monkeypatch):
    monkeypatch.setattr("gtbench_torch.plots.plot_all", lambda reports: {})  # drawing takes long, and has its own tests
    monkeypatch.setattr("gtbench_torch._page.page.select_worst_regions", lambda reports, count: {})
    results, out, err = run("demo --html demo.html --csv demo.csv")
    argmax, decoded, shifted, skipping = (result["scalars"] for result in results.values())
    assert argmax["label_accuracy"] > 0.98 and argmax["base_f1"] > 0.9 and argmax["locus_f1"] == 0
    assert 1 > decoded["locus_f1"] > skipping["locus_f1"] > shifted["locus_f1"] > 0
    assert shifted["neighborhood_hit_f1"] == 1 > shifted["exon_f1"]
    bases = {np.sum(result["NUCLEOTIDE_CLASSIFICATION"]["confusion_matrix"]) for result in results.values()}
    assert len(bases) == 1  # the model and the baselines are scored on the same bases
    header, *rows = (line.split() for line in out.split("\n\n")[-2].splitlines()[:-1])
    assert header == ["method", "locus_f1", "exon_f1", "base_f1"] and [row[0] for row in rows] == list(results)
    value, low, high = (float(text.strip("[],")) for text in rows[1][1:4])
    assert low < value == round(decoded["locus_f1"], 3) < high
    assert "warning" not in err and len(out.splitlines()) <= 24
    scores, _, levels = read_page("demo.html").tables
    assert levels["locus"][1].endswith(f"{value:.3f} [{low:.3f}, {high:.3f}]")
    assert scores["locus_f1"][1].startswith(f"{value:.3f} [{low:.3f}, {high:.3f}]")
    assert scores["gene_split_rate\xa0↓"][0].startswith("1.000")  # the main error of argmax
    assert len(Path("demo.csv").read_text().splitlines()) == 5


def test_real_predictors_get_the_expected_counts(run, shared):
    directory = shlex.quote(str(shared / "data" / "bend_genes"))
    names = ["augustus", "segmentnt", "tiberius"]
    preds = " ".join(f"--pred {directory}/{name}.npz" for name in names)
    results, _, _ = run(f"score --target {directory}/ground_truth.npz {preds} {LABELS}")
    assert list(results) == names
    for name, result in results.items():
        expected = json.loads(gzip.decompress((shared / "expected" / f"real_{name}.json.gz").read_bytes()))["expected"]
        assert get_perfect_hit_counts(result) == get_perfect_hit_counts(expected)
        assert result["false_transitions"] == expected["false_transitions"]
        family = "STRUCTURAL_COHERENCE"
        key = "transcript_match_class"
        assert result[family][key] == expected[family][key]


def test_arrays_are_paired_by_key_and_methods_are_named(run):
    Path("lr=0.1").mkdir()
    np.savez("lr=0.1/run.npz", a=SHIFTED, b=SHIFTED[1:])
    results, out, _ = run(f"{SCORE} --pred mine.npz --pred oracle=truth.npz lr=0.1/run.npz best=lr=0.1/run.npz")
    counts = {name: get_perfect_hit_counts(result) for name, result in results.items()}
    assert counts == {"mine": (3, 1, 1), "oracle": (4, 0, 0), "run": (2, 2, 2), "best": (2, 2, 2)}
    assert all(name in out for name in results)


@pytest.mark.parametrize("dtype", ["u1", "<i8", ">i4", "<f8"])
def test_npy_with_padding(run, dtype):
    np.save("t.npy", np.asfortranarray([TARGET, [*TARGET[:5], 9, 9, 9, 9, 9]], dtype=dtype))
    np.save("p.npy", np.array([SHIFTED, SHIFTED], dtype=dtype))
    results, _, err = run(f"score --target t.npy --pred p.npy {LABELS} --ignore-index 9 --backend torch")
    assert (get_perfect_hit_counts(results["p"]), err) == ((2, 1, 1), "")


def test_scores_whose_class_axis_is_ambiguous(run, run_failing):
    np.save("t.npy", [[1, 2, 2, 1]])
    np.save("p.npy", np.eye(4, dtype=np.float32)[None, [1, 2, 2, 1]])
    command = f"score --target t.npy --pred p.npy {LABELS} --backend torch"
    assert "--class-dim" in run_failing(command)
    assert get_perfect_hit_counts(run(f"{command} --class-dim -1")[0]["p"]) == (1, 0, 0)


def test_scope_flag_selects_the_exon_roles(run):
    np.savez("truth.npz", a=[0, 1, 2, 2, 0])
    np.savez("mine.npz", a=[0, 0, 2, 2, 0])
    command = f"{SCORE} --pred mine.npz --labels background=0,utr=1,cds=2,intron=3"
    assert get_perfect_hit_counts(run(command)[0]["mine"]) == (0, 1, 1)
    assert get_perfect_hit_counts(run(f"{command} --scope cds")[0]["mine"]) == (1, 0, 0)


def test_metrics_flag_selects_the_families(run):
    result = run(f"{SCORE} --pred mine.npz --metrics region_discovery,STATE_TRANSITIONS")[0]["mine"]
    assert {"REGION_DISCOVERY", "transition_failures"} <= result.keys()
    assert "STRUCTURAL_COHERENCE" not in result
    assert "STRUCTURAL_COHERENCE" in run(f"{SCORE} --pred mine.npz --metrics all")[0]["mine"]


def test_tracks_without_introns(run, run_failing):
    np.savez("truth.npz", a=[1, 2, 1, 1, 1, 2, 1])
    command = f"{SCORE} --pred truth.npz"
    inferred = run(f"{command} --infer-introns")[0]["truth"]
    assert inferred["false_transitions"]["stable_position_counts"]["INTRON"] == 2
    assert "--no-intron-chain" in run_failing(f"{command} --labels background=1,exon=2")
    chains = run(f"{command} --labels background=1,exon=2 --no-intron-chain")[0]["truth"]["STRUCTURAL_COHERENCE"]
    assert "exon_chain" in chains
    assert "intron_chain" not in chains


def test_parse_labels_accepts_every_role_and_several_ids():
    text = "background=0, five_prime_utr=1,CDS=2-4,9,three_prime_utr=5,intron_label=6,intron=10,splice_donor=7,"
    assert parse_labels(text + "splice_acceptor=8") == LabelConfig(
        background_label=0,
        five_prime_utr_label=1,
        cds_label=[2, 3, 4, 9],
        three_prime_utr_label=5,
        intron_label=[6, 10],
        splice_donor_label=7,
        splice_acceptor_label=8,
    )


def test_a_warning_is_one_line_for_each_method(run):
    np.savez("truth.npz", a=[1, 2, 4, 1, 1])
    _, _, err = run(f"{SCORE} --pred x=truth.npz y=truth.npz {LABELS},splice_donor=4,splice_acceptor=5")
    assert [line.split(": ")[:3] for line in err.splitlines()] == [["gtbench", "warning", name] for name in "xy"]
    assert "malformed" in err


def test_a_note_is_printed_once_with_its_methods(run, monkeypatch):
    monkeypatch.setattr(Report, "note_messages", ["Look twice."])
    _, out, _ = run(f"{SCORE} --pred mine.npz truth.npz")
    assert out.count("Look twice.") == 1
    assert "Note (mine, truth): Look twice." in out


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        ("", "required: command"),
        ("scour", "scour"),
        ("score --pred mine.npz", "--target"),
        (f"{SCORE} --pred mine.npz --colour", "--colour"),
        (f"{SCORE} --pred mine.npz --ignore-index x", "--ignore-index"),
        (f"{SCORE} --pred mine.npz --metrics exons", "EXONS"),
        (f"{SCORE} --pred mine.npz --scope cds", "--scope=cds needs ids for the role cds"),
        (f"{SCORE} --pred mine.npz --device gpu", "'gpu' is not a device"),
        (f"{SCORE} --pred mine.npz --device cuda:99", "cuda:99 cannot be used"),
        (f"{SCORE} --pred mine.npz --device meta", "meta cannot be used"),
        (f"{SCORE} --pred mine.npz --pred mine=truth.npz", "both named 'mine'"),
        (f"{SCORE} --pred =mine.npz", "NAME=FILE"),
        (f"{SCORE} --pred mine=", "NAME=FILE"),
        (f"{SCORE} --pred absent.npz", "absent.npz: cannot read it: No such file"),
        (f"{SCORE} --pred lr=0.1/absent.npz", "absent.npz: cannot read it: No such file"),
        (f"{SCORE} --pred here=.", ".: cannot read it"),
        (f"{SCORE} --pred mine.npz --labels 1,2,3", "'1' is not ROLE=ID"),
        (f"{SCORE} --pred mine.npz --labels background=1,exons=2", "'exons' is not a role"),
        (f"{SCORE} --pred mine.npz --labels exon=2", "background"),
        (f"{SCORE} --pred mine.npz --labels background=1,exon=1", "two roles: background and exon"),
        (f"{SCORE} --pred mine.npz --labels background=-1,exon=2", "background has '-1'"),
        (f"{SCORE} --pred mine.npz --labels background=1,exon=5-2", "exon has '5-2'"),
        (f"{SCORE} --pred mine.npz --labels background=1,exon=2-65536", "65,535"),
    ],
)
def test_invalid_arguments_are_rejected(run_failing, command, expected_text):
    assert expected_text in run_failing(command)


def save_to_bytes(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def write_text_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", "text")
        archive.writestr("b", "text")


RAGGED = np.array([TARGET, TARGET[1:]], dtype=object)
VALID_NPZ = save_to_bytes(np.savez, a=SHIFTED, b=TARGET[1:])
BAD_FILES = {
    "empty": (b"", "is empty"),
    "text": (b"1,1,2,2\n", "not an .npy or .npz file"),
    "pickle": (pickle.dumps([1, 2]), "not an .npy or .npz file"),
    "no arrays": (save_to_bytes(np.savez), "no arrays"),
    "empty array": (save_to_bytes(np.save, np.zeros(0)), "is empty"),
    "cut npz": (VALID_NPZ[:-30], "damaged"),
    "cut npy": (save_to_bytes(np.save, TARGET)[:-8], "damaged"),
    "changed bytes": (VALID_NPZ.replace(SHIFTED.tobytes(), TARGET.tobytes()), "key 'a': the file is damaged"),
    "objects in npy": (save_to_bytes(np.save, RAGGED), "pickled"),
    "objects in npz": (save_to_bytes(np.savez, a=TARGET, b=RAGGED), "key 'b': holds pickled"),
    "strings": (save_to_bytes(np.savez, a=TARGET, b=["exon"]), "key 'b': holds values of type <U4"),
    "other zip": (save_to_bytes(write_text_zip), "key 'a': not a NumPy array"),
}


@pytest.mark.parametrize("case", BAD_FILES)
@pytest.mark.parametrize("flags", ["--pred mine.npz bad.npz", "--pred mine.npz --target bad.npz"])
def test_a_bad_file_is_named(run_failing, case, flags):
    content, expected_text = BAD_FILES[case]
    Path("bad.npz").write_bytes(content)
    line = run_failing(f"{SCORE} {flags} --json out.json")
    assert line.startswith("bad.npz: ")
    assert expected_text in line


@pytest.mark.parametrize("flags", ["--pred mine.npz bad.npz", "--pred mine.npz --target bad.npz"])
@pytest.mark.parametrize(
    ("arrays", "expected_text"),
    [({"b": [7] * 9}, "7"), ({"b": [1.5] * 9}, "1.5"), ({"b": TARGET}, "10"), ({}, "'b'")],
    ids=["unknown label", "fraction", "length", "missing key"],
)
def test_bad_content_names_the_file_and_the_key(run_failing, flags, arrays, expected_text):
    np.savez("bad.npz", a=TARGET, **arrays)
    line = run_failing(f"{SCORE} {flags}")
    assert all(part in line for part in ("bad.npz", "'b'", expected_text))


def test_padding_points_to_the_flag(run_failing):
    np.savez("truth.npz", a=TARGET, b=[-100] * 9)
    line = run_failing(f"{SCORE} --pred mine.npz")
    assert line.startswith("truth.npz: ")
    assert "--ignore-index=-100" in line


def test_npy_cannot_be_paired_with_npz(run_failing):
    np.save("p.npy", TARGET)
    assert run_failing(f"{SCORE} --pred p.npy").startswith("p.npy: cannot be paired with truth.npz")


@pytest.mark.parametrize("path", ["absent/out.json", ".", "truth.npz/out.json", "truth.npz"])
def test_an_unusable_json_path_is_found_before_the_work(run_failing, path):
    np.savez("mine.npz", a=TARGET, b=[7] * 9)  # scoring would fail with another message
    assert run_failing(f"{SCORE} --pred mine.npz --json {path}").startswith(f"{path}: ")


def test_a_failed_write_leaves_the_old_json(run_failing, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    Path("out.json").write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    assert "No space left" in run_failing(f"{SCORE} --pred mine.npz --json out.json")
    assert Path("out.json").read_text() == "old"


def test_json_keeps_a_link_and_its_files_mode(run):
    Path("real.json").touch(mode=0o600)
    Path("out.json").symlink_to("real.json")
    assert list(run(f"{SCORE} --pred mine.npz")[0]) == ["mine"]
    assert Path("out.json").is_symlink()
    assert stat.S_IMODE(Path("real.json").stat().st_mode) == 0o600


def test_json_goes_into_a_pipe():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert main(shlex.split(f"{SCORE} --pred mine.npz --metrics region_discovery --json pipe")) == 0
        assert list(json.load(pipe)) == ["mine"]


@pytest.mark.parametrize(
    ("step", "terminal", "expected_pattern"),
    [
        (0, False, ""),
        (60, False, r"(mine: . of 2 sequences\n)*mine: 2 of 2 sequences\n"),
        (60, True, r"(\r[^\n]*)?\rmine: 100%[^\n]* 2/2 [^\n]*\r +\r"),
    ],
    ids=["quick", "log", "terminal"],
)
def test_progress_shows_on_long_work_only(run, monkeypatch, step, terminal, expected_pattern):
    monkeypatch.setattr("tqdm.std.time", itertools.count(0, step).__next__)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    _, _, err = run(f"{SCORE} --pred mine.npz")
    assert re.fullmatch(expected_pattern, err)


def test_the_module_runs_as_a_program():
    command = [sys.executable, "-m", "gtbench_torch", "score", "--help"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert "--labels" in process.stdout


@pytest.mark.parametrize(
    ("preds", "target", "flag"),
    [
        ([0, 2, 2, 2, 2, 0], [0, 2, 0, 0, 0, 0], "--stop-codon=either"),
        ([0, 2, 0, 2, 0], [0, 2, 0, 2, 0], "--unit=gene"),
        ([2, 3, 2], [2, 3, 2], "--truncated=score"),
    ],
)
def test_a_notes_flag_can_be_passed_as_printed(run, preds, target, flag):
    np.save("p.npy", preds)
    np.save("t.npy", target)
    command = "score --target t.npy --pred p.npy --preset helixer"
    assert flag in run(command)[1]
    results, out, _ = run(f"{command} {flag}")
    assert "Note" not in out
    assert results["p"]["scalars"]["gene_f1"] == 1


@pytest.mark.parametrize(("flag", "offset"), [("", 1), ("--reverse b", 1), ("--reverse 'a*'", -1), ("--reverse", -1)])
def test_reverse_flag_reverses_the_matching_rows(run, flag, offset):
    results, _, _ = run(f"{SCORE} --pred mine.npz {flag}")
    assert [shift["offset"] for shift in results["mine"]["STRUCTURAL_COHERENCE"]["boundary_shift_offsets"]] == [offset]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reverse '*_rev'", "no key of truth.npz"),
        ("--preset bend", "not allowed with"),
        ("--terminal-tolerance -1", "from 0"),
    ],
)
def test_invalid_gene_flags_are_rejected(run_failing, flags, message):
    assert message in run_failing(f"{SCORE} --pred mine.npz {flags}")
