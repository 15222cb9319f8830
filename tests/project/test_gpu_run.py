"""The parts of `make gpu` that need no GPU: the check of requirements, the results file and the test selection."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu


def test_all_missing_requirements_are_listed_before_any_step(tmp_path):
    command = [sys.executable, "-E", "-S", "-m", "benchmarks.gpu", "--results", tmp_path / "results.txt"]
    process = subprocess.run(command, cwd=gpu.ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (process.returncode, process.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert process.stderr.splitlines()[1:] == [
        "  the packages torch triton torchmetrics numpy numba matplotlib pyfaidx pyarrow pytest pytest-xdist "
        "hypothesis lightning lazy_loader tqdm biopython",
        "  a C compiler, for Triton",
        "  a CUDA device that torch can use",
    ]


@pytest.mark.parametrize("available", [False, True])
def test_gpu_requirement_follows_torch_cuda_is_available(monkeypatch, available):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert ("a CUDA device that torch can use" not in gpu.find_missing_requirements()) == available


def make_python_command(program):
    return [sys.executable, "-c", program]


def test_results_file_has_all_output_of_failing_steps(tmp_path):
    steps = {
        "Tests": make_python_command("raise SystemExit('1 failed')"),
        "Benchmark": make_python_command("import os; print('| 12 µs |'); os.kill(os.getpid(), 9)"),
        "More": make_python_command("import benchmarks; print('still run')"),
    }
    assert not gpu.run_steps("GPU: none", steps, tmp_path / "results.txt")
    lines = (tmp_path / "results.txt").read_text(encoding="utf-8").splitlines()
    assert {"GPU: none", "1 failed", "| 12 µs |", "still run"} <= set(lines)
    assert any(line.startswith("Benchmark: exit status -9") for line in lines)
    assert lines[-1] == "FAILED: Tests, Benchmark"


def test_results_file_omits_directories_user_and_host(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/ada"))
    monkeypatch.setattr(platform, "node", lambda: "node7.lab.example")
    output = f"/home/ada/.triton {gpu.ROOT}/tests {sys.prefix}/lib /tmp/pytest-of-ada/0 node7.lab.example node7:1"
    assert gpu.run_steps("", {"Tests": make_python_command(f"print({output!r})")}, tmp_path / "results.txt")
    lines = (tmp_path / "results.txt").read_text().splitlines()
    assert "~/.triton ./tests <python>/lib /tmp/pytest-of-user/0 <host> <host>:1" in lines


def test_cuda_test_files_are_selected_by_marker_or_fixture(tmp_path):
    texts = {
        "marked": "import pytest, helpers\n@pytest.mark.cuda\ndef test(): ...",
        "by_fixture": "import os, pandas\nfrom nbclient.util import run_sync\ndef test(engine): ...",
        "other": "def test(): engine = 1",
    }
    for name, text in texts.items():
        (tmp_path / f"test_{name}.py").write_text(text)
    (tmp_path / "helpers.py").touch()
    actual = {path.stem: extra_imports for path, extra_imports in gpu.find_cuda_test_files(tmp_path).items()}
    assert actual == {"test_marked": [], "test_by_fixture": ["nbclient", "pandas"]}


def test_every_cuda_test_of_the_suite_is_selected(request):
    collected = {item.path.resolve() for item in request.session.items if item.get_closest_marker("cuda")}
    selected = {path for path, extra_imports in gpu.find_cuda_test_files().items() if not extra_imports}
    assert collected | {gpu.ROOT / "tests/ops/test_kernels.py"} <= selected
