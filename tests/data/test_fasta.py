"""FASTA input: in-place reading, the shared temporary copy, and modified or invalid files."""

import contextlib
import errno
import gzip
import itertools
import os
import pickle
import random
import re
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gtbench_torch import Annotation, Decoder, GenomeWindows, LabelConfig, Transcript
from gtbench_torch._cli import main
from gtbench_torch._limits import LIMITS
from gtbench_torch.data import _fasta_file, _fasta_index
from gtbench_torch.data._genome import Genome

CDS_CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2)
FASTA_BYTES = b">a\nACGT\nTTGA\nC\n>b\nGGCC\n"
LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")
PARAMETRIZE_COMPRESSION = pytest.mark.parametrize("encode_file", [bytes, gzip.compress], ids=["in place", "copied"])


@pytest.fixture
def temp_directory(tmp_path, monkeypatch):
    """Set and return the temporary directory of this process and of its subprocesses."""
    (directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


@pytest.fixture
def fasta(tmp_path):
    (path := tmp_path / "genome.fa").write_bytes(gzip.compress(FASTA_BYTES))
    return path


def stat_open_copies(temp_directory, *other_pids):
    """Return the ``stat`` result of each file in `temp_directory` that is open in this process or in `other_pids`."""
    stat_by_inode = {}
    for link in (link for pid in ("self", *other_pids) for link in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().parent == temp_directory:
                stat_by_inode[link.stat().st_ino] = link.stat()
    return list(stat_by_inode.values())


def make_windows(path, **options):
    return GenomeWindows(path, None, CDS_CONFIG, length=9, strands="+", **options)


def get_window_dna(windows):
    return ["".join("ACGTN"[base] for base in item["dna"][item["mask"]]) for item in windows]


def test_u_is_t_in_files_proteins_and_strings(fasta):
    rna = "CCAUGuuuUGGUAACC"
    fasta.write_text(f">a\n{rna}\n")
    (item,) = GenomeWindows(fasta, None, CDS_CONFIG, length=16, strands="-", one_hot=True)
    assert "".join("ACGTN"[base] for base in item["dna"][:, :5].argmax(1)) == "GGTTACCAAAACATGG"
    gene = Transcript("g", "+", ((2, 14),), ((2, 14),), "t", "a")
    Annotation.from_transcripts("genes", [gene]).write_proteins(fasta.with_name("out.faa"), fasta)
    assert fasta.with_name("out.faa").read_text() == ">t\nMFW\n"
    labels = torch.tensor([[0] * 2 + [1] * 12 + [0] * 2])
    assert Decoder(CDS_CONFIG, min_cds=3)(9 * torch.eye(3)[labels], [rna]).equal(labels)


@LINUX_ONLY
@pytest.mark.parametrize(
    "text",
    [
        FASTA_BYTES,
        FASTA_BYTES[:-1],
        FASTA_BYTES + b"\n\n",
        FASTA_BYTES.replace(b"\n", b"\r\n"),
        b">a caf\xe9\nACGTTTGAC\n\n>empty\n>b\nGG\nCC",
    ],
)
def test_an_evenly_wrapped_file_is_read_in_place(fasta, temp_directory, text):
    (fasta := fasta.with_name("plain.fa.gz")).write_bytes(text)
    windows = make_windows(fasta)
    assert get_window_dna(windows) == ["ACGTTTGAC", "GGCC"]
    assert not stat_open_copies(temp_directory) and not list(temp_directory.iterdir())


def test_any_line_wrapping_yields_the_same_sequences(fasta, monkeypatch):
    rng = random.Random(0)
    in_place_flags = set()
    monkeypatch.setattr(_fasta_file, "_MTIME_RESOLUTION_SECONDS", 0)
    for trial in range(300):
        LIMITS.fasta_chunk_length = rng.randint(2, 30)
        sequences = {name: "".join(rng.choices("ACGTn", k=rng.randint(0, 14))) for name in "ab"}
        text = ""
        for name, letters in sequences.items():
            width = rng.randint(1, 6)
            end = rng.choice(["\n", "\r\n"])
            text += f">{name}{end}"
            while letters:
                size = width if rng.random() < 0.9 else rng.randint(0, 7)
                text += letters[:size] + (end if rng.random() < 0.9 else rng.choice(["\n", "\r", "\r\n", " \n"]))
                letters = letters[size:]
        (path := fasta.with_name(f"{trial}.fa")).write_bytes(text.encode())
        genome = Genome(path)
        in_place_flags.add(genome._get_current_file().in_place)
        assert genome.lengths == {name: len(letters) for name, letters in sequences.items()}, text
        for name, letters in sequences.items():
            for start in range(len(letters)):
                end = rng.randint(start, len(letters))
                assert genome.read_letters(name, start, end).decode() == letters[start:end], text
    assert in_place_flags == {True, False}


@PARAMETRIZE_COMPRESSION
def test_only_the_sequences_in_use_must_be_dna(fasta, encode_file):
    fasta.write_bytes(encode_file(FASTA_BYTES + b">protein\nMKLE\n"))
    assert get_window_dna(make_windows(fasta, sequences=["b"])) == ["GGCC"]
    with pytest.raises(ValueError, match="'protein' holds 'L'"):
        make_windows(fasta)


@LINUX_ONLY
def test_datasets_and_pickles_share_a_private_copy_until_the_last_is_deleted(fasta, temp_directory):
    serialized = pickle.dumps(make_windows(fasta))
    assert not stat_open_copies(temp_directory)
    datasets = [pickle.loads(serialized)]
    assert len(stat_open_copies(temp_directory)) == 1, (
        "before any item, or the workers would create another copy in each epoch"
    )
    datasets += [make_windows(fasta, sequences=[name]) for name in "ab"]
    assert [get_window_dna(dataset) for dataset in datasets] == [["ACGTTTGAC", "GGCC"], ["ACGTTTGAC"], ["GGCC"]]
    assert [copy.st_mode & 0o777 for copy in stat_open_copies(temp_directory)] == [0o600]
    datasets.clear()
    assert not stat_open_copies(temp_directory) and not list(temp_directory.iterdir())


#: Opens the FASTA file after one line of stdin, then executes the next line. It avoids torch, to start quickly.
RANK_SCRIPT = """
import os, pathlib, sys, time
from gtbench_torch.data import _fasta_file
def write_copy(path, copy, write=_fasta_file.write_copy):
    copy.write(bytes(8) + b"unfinished" * 99); copy.flush()
    print("writes", flush=True)
    time.sleep(float(sys.argv[2]))
    return write(path, copy)
_fasta_file.write_copy = write_copy
print("ready", flush=True)
input()
file = _fasta_file.open_fasta(pathlib.Path(sys.argv[1]))
print(file.read_letters("a", 2, 9).decode(), flush=True)
exec(input())
"""


@contextlib.contextmanager
def start_ranks(fasta, rank_count, write_delay_seconds):
    """Yield `rank_count` processes that open `fasta` concurrently. Writing the copy takes `write_delay_seconds`."""
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", RANK_SCRIPT, fasta, str(write_delay_seconds)]
        pipes = subprocess.PIPE
        options = {"stdin": pipes, "stdout": pipes, "text": True, "bufsize": 1, "cwd": Path(__file__).parents[2]}
        ranks = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(rank_count)]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * rank_count
        for rank in ranks:
            print(file=rank.stdin)
        yield ranks


@LINUX_ONLY
def test_concurrent_ranks_share_one_copy_and_remove_it_on_any_exit(fasta, temp_directory):
    with start_ranks(fasta, 3, 0.3) as ranks:
        lines = [rank.stdout.readline() for rank in ranks]
        assert sorted(lines) == ["GTTTGAC\n", "GTTTGAC\n", "writes\n"]
        assert ranks[lines.index("writes\n")].stdout.readline() == "GTTTGAC\n"
        assert len(stat_open_copies(temp_directory, *(rank.pid for rank in ranks))) == 1
        for rank, exit_statement in zip(ranks, ["pass", "os._exit(0)", "os.kill(os.getpid(), 15)"], strict=True):
            print(exit_statement, file=rank.stdin)
        assert [rank.wait() for rank in ranks] == [0, 0, -signal.SIGTERM]
    assert not list(temp_directory.iterdir())


@LINUX_ONLY
def test_a_copy_whose_writer_is_killed_is_written_again(fasta, temp_directory):
    with start_ranks(fasta, 1, 60) as (rank,):
        assert rank.stdout.readline() == "writes\n"
        threading.Timer(0.3, rank.kill).start()
        assert get_window_dna(make_windows(fasta)) == ["ACGTTTGAC", "GGCC"]
    assert not list(temp_directory.iterdir())


@LINUX_ONLY
def test_the_partial_copy_of_a_killed_process_is_removed_once_it_is_old(fasta, temp_directory):
    with mock.patch.object(Path, "unlink"):  # a killed process never unlinks its copy
        make_windows(fasta)
    (orphan_path,) = temp_directory.iterdir()
    assert orphan_path.stat().st_mode & 0o777 == 0o600
    fasta.write_bytes(gzip.compress(b">c\nTT\n"))
    assert get_window_dna(make_windows(fasta)) == ["TT"]
    assert list(temp_directory.iterdir()) == [orphan_path], "its process may still be writing"
    os.utime(orphan_path, (0, 0))
    assert get_window_dna(make_windows(fasta)) == ["TT"]
    assert not list(temp_directory.iterdir())


@LINUX_ONLY
@pytest.mark.parametrize("file_kind", ["symlink", "hard_link", "world_readable", "other_owner"])
def test_an_existing_file_that_is_not_private_is_neither_read_nor_written(
    fasta, temp_directory, monkeypatch, file_kind
):
    copy_paths = []
    original_write_copy = _fasta_file.write_copy

    def record_copy_path(path, copy):
        copy_paths.extend(temp_directory.iterdir())
        return original_write_copy(path, copy)

    monkeypatch.setattr(_fasta_file, "write_copy", record_copy_path)
    make_windows(fasta)
    (copy_path,) = copy_paths
    (other_fasta := fasta.with_name("other.fa")).write_text(">a\nTTTT\n")
    other_path = copy_path if file_kind in ("world_readable", "other_owner") else fasta.with_name("other_copy")
    with other_path.open("w+b") as other_copy:
        original_write_copy(other_fasta, other_copy)
        other_path.chmod(0o644 if file_kind == "world_readable" else 0o600)
        if file_kind == "other_owner":
            monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        elif file_kind != "world_readable":
            (os.symlink if file_kind == "symlink" else os.link)(other_path, copy_path)
        assert get_window_dna(make_windows(fasta)) == ["ACGTTTGAC", "GGCC"]
        assert _fasta_index.read_copy_index(other_copy)["a"].length == 4


@PARAMETRIZE_COMPRESSION
@pytest.mark.parametrize(
    ("prefix", "expected_error"),
    [(b">a\n", None), (b">a ", "header line of 1,048,576"), (b"", "does not start with")],
)
def test_a_long_line_is_not_held_in_memory(fasta, encode_file, prefix, expected_error):
    line_length = 16 << 20
    fasta.write_bytes(encode_file(prefix + b"A" * line_length))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=expected_error) if expected_error else contextlib.nullcontext():
            assert Genome(fasta).lengths == {"a": line_length}
        assert tracemalloc.get_traced_memory()[1] < line_length // 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize(
    ("encode_file", "action"),
    [(bytes, "indexing"), (lambda content: gzip.compress(content, 0), "unpacking")],
    ids=["in place", "copied"],
)
def test_slow_reading_shows_progress_on_a_terminal(fasta, monkeypatch, capsys, encode_file, action, is_terminal):
    fasta.write_bytes(encode_file(b">a\n" + b"ACGT\n" * 300_000 + b">b\n" + b"ACGT\n" * 350_000))
    monkeypatch.setattr("tqdm.std.time", itertools.count(0, 60).__next__)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    make_windows(fasta)
    counts = re.findall(rf"{action} genome.fa:[^\r]* (\d/\d) ", stderr := capsys.readouterr().err)
    assert counts == ["1/3", "2/3", "3/3"] if is_terminal else not stderr


@PARAMETRIZE_COMPRESSION
def test_the_length_of_a_sequence_name_is_limited(fasta, encode_file):
    fasta.write_bytes(encode_file(b">" + b"a" * 1024 + b"\nACGT\n"))
    assert Genome(fasta).names == ["a" * 1024]
    fasta.write_bytes(encode_file(b">" + b"a" * 1025 + b"\nACGT\n"))
    with pytest.raises(ValueError, match="sequence name of over 1,024 characters"):
        Genome(fasta)


@pytest.mark.skipif(sys.platform == "win32", reason="inherits a handle")
@pytest.mark.filterwarnings("ignore:.*worker processes")
def test_a_spawned_worker_inherits_the_copy_also_on_a_file_system_without_locks(fasta, temp_directory, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    both = make_windows(fasta, sequences=["a"]) + make_windows(fasta, sequences=["b"])
    assert not list(temp_directory.iterdir())
    fasta.unlink()
    assert get_window_dna(DataLoader(both, None, num_workers=1, multiprocessing_context="spawn")) == [
        "ACGTTTGAC",
        "GGCC",
    ]


@LINUX_ONLY
def test_a_pipe_is_read_once(temp_directory):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, FASTA_BYTES)
    os.close(write_descriptor)
    windows = make_windows(f"/dev/fd/{read_descriptor}")
    serialized = pickle.dumps(windows)
    assert get_window_dna(windows) == get_window_dna(pickle.loads(serialized)) == ["ACGTTTGAC", "GGCC"]
    del windows
    with pytest.raises(ValueError, match="was a pipe"):
        pickle.loads(serialized)[0]
    os.close(read_descriptor)


@LINUX_ONLY
def test_full_disk_error_reports_the_temporary_directory(fasta, temp_directory, monkeypatch, capsys):
    def write_copy(path, copy):
        with open("/dev/full", "r+b") as full:
            os.dup2(full.fileno(), copy.fileno())
        copy.write(FASTA_BYTES)
        copy.flush()

    monkeypatch.setattr(_fasta_file, "write_copy", write_copy)
    with pytest.raises(OSError, match=f"temporary directory {temp_directory} is full.*set TMPDIR") as caught:
        make_windows(fasta)
    assert caught.value.errno == errno.ENOSPC
    np.savez(scores := fasta.with_name("scores.npz"), **{f"b{strand}": np.eye(4) for strand in "+-"})
    output = fasta.with_name("genes.gff3")
    assert main(["decode", f"--scores={scores}", f"--genome={fasta}", "--preset=helixer", "-o", str(output)]) == 2
    assert capsys.readouterr().err.startswith(f"gtbench: error: the temporary directory {temp_directory} is full")


@PARAMETRIZE_COMPRESSION
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (FASTA_BYTES.replace(b"TTGA", b"TTGC"), "'a' differs"),
        (FASTA_BYTES.replace(b"GGCC", b"GGC"), "'b' differs"),
        (FASTA_BYTES.replace(b">b", b">c"), "'b' is gone"),
    ],
)
def test_modified_file_is_rejected_by_live_and_pickled_datasets(fasta, encode_file, changed, message):
    fasta.write_bytes(encode_file(FASTA_BYTES))
    live = make_windows(fasta)
    original_stat = fasta.stat()
    serialized = pickle.dumps(live)
    fasta.write_bytes(encode_file(changed))
    os.utime(fasta, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    for windows in (live, pickle.loads(serialized)):
        with pytest.raises(ValueError, match=f"genome.fa has changed since the data set was made.*{message}"):
            windows[0]


@PARAMETRIZE_COMPRESSION
def test_rewritten_file_with_the_same_sequences_is_accepted(fasta, encode_file):
    fasta.write_bytes(encode_file(FASTA_BYTES))
    live = make_windows(fasta)
    serialized = pickle.dumps(live)
    for content in (encode_file(FASTA_BYTES), b">b\nGG\nCC\n>a note\nACGTTTGAC\n", gzip.compress(FASTA_BYTES)):
        fasta.write_bytes(content)
        assert get_window_dna(live) == get_window_dna(pickle.loads(serialized)) == ["ACGTTTGAC", "GGCC"]


@PARAMETRIZE_COMPRESSION
def test_pickle_loads_without_its_file_but_indexing_raises(fasta, encode_file):
    fasta.write_bytes(encode_file(FASTA_BYTES))
    serialized = pickle.dumps(make_windows(fasta))
    fasta.unlink()
    windows = pickle.loads(serialized)
    assert len(windows) == 2
    with pytest.raises(ValueError, match="genome.fa is gone"):
        windows[0]


def test_legacy_pickle_with_a_named_copy_yields_its_items(tmp_path, monkeypatch):
    """stored/1/windows.gz was made by commit b3eaaee. Its pickles name their FASTA files by relative paths."""
    archive = pickle.loads(gzip.decompress((Path(__file__).parents[1] / "stored/1/windows.gz").read_bytes()))
    monkeypatch.chdir(tmp_path)
    for pickled, expected in archive["windows"].values():
        for name, content in archive["files"].items():
            Path(name).write_bytes(content)
        for windows in (pickle.loads(pickled), pickle.loads(pickle.dumps(pickle.loads(pickled)))):
            items = [{key: np.asarray(value).tolist() for key, value in item.items()} for item in windows]
            # That release's items lacked these keys.
            assert all(0 <= item.pop("window_index") < item.pop("n_windows") for item in items)
            assert all(isinstance(item.pop("window_group"), int) for item in items)
            assert all(item.pop("genetic_code") == 1 for item in items)
            assert items == expected
        for name in archive["files"]:
            Path(name).write_text(">one\nACGT\n")
        with pytest.raises(ValueError, match="has changed"):
            pickle.loads(pickled)[0]
