"""Run the epoch benchmark, the CUDA tests and the update benchmark on a GPU, and write their output to one file.

Installs nothing, and imports only the standard library until `find_missing_requirements` has returned nothing.
"""

from __future__ import annotations

import argparse
import ast
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: The import names of the required packages.
PACKAGES = (
    "torch", "triton", "torchmetrics", "numpy", "numba", "matplotlib", "pyfaidx", "pyarrow", "pytest", "xdist",
    "hypothesis", "lightning", "lazy_loader", "tqdm", "Bio",
)  # fmt: skip
_NAMES_ON_PYPI = {"xdist": "pytest-xdist", "Bio": "biopython"}
#: Each pytest worker allocates GPU memory.
_MAX_WORKER_COUNT = 16


def find_missing_requirements() -> list[str]:
    """Return a description of each requirement that this Python or this machine does not meet."""
    missing = ["Python 3.12 or later"] if sys.version_info < (3, 12) else []
    if missing_packages := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        missing.append(f"the packages {' '.join(_NAMES_ON_PYPI.get(name, name) for name in missing_packages)}")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        missing.append("a C compiler, for Triton")
    if not (
        shutil.which("nvidia-smi")
        if "torch" in missing_packages
        else importlib.import_module("torch").cuda.is_available()
    ):
        missing.append("a CUDA device that torch can use")
    return missing


def find_cuda_test_files(test_directory: Path = ROOT / "tests") -> dict[Path, list[str]]:
    """Map each file in `test_directory` that uses the ``cuda`` marker or the ``engine`` fixture to its extra imports.

    An import is extra if it is not in `PACKAGES`, the standard library or this repository.
    """
    available_modules = {
        *PACKAGES,
        *sys.stdlib_module_names,
        *(path.stem for path in (*ROOT.iterdir(), *test_directory.iterdir(), *test_directory.glob("support/*"))),
    }
    files = {}
    for path in sorted(test_directory.rglob("test_*.py")):
        tree = ast.parse(text := path.read_text(encoding="utf-8"))
        if "mark.cuda" in text or any(isinstance(node, ast.arg) and node.arg == "engine" for node in ast.walk(tree)):
            names = [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
            names += [node.module for node in tree.body if isinstance(node, ast.ImportFrom) and not node.level]
            sibling_modules = {sibling.stem for sibling in path.parent.glob("*.py")}
            files[path] = sorted({name.partition(".")[0] for name in names} - available_modules - sibling_modules)
    return files


def anonymize_text(text: str) -> str:
    """Replace the host name, the user name and local directories in `text` by placeholders."""
    placeholders = {Path.home(): "~", Path(sys.base_prefix): "<python>", Path(sys.prefix): "<python>"}
    placeholders |= {_get_shared_directory(): "<shared>", ROOT: "."}
    names = {str(path): name for directory, name in placeholders.items() for path in (directory, directory.resolve())}
    for path in sorted(names.keys() - {"/"}, key=len, reverse=True):
        text = re.sub(rf"{re.escape(path)}(?![\w-])", names[path], text)
    for host in filter(None, (platform.node(), platform.node().partition(".")[0])):
        text = re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", "<host>", text)
    return re.sub(r"pytest-of-[^/\s]+", "pytest-of-user", text)


def run_steps(heading: str, steps: dict[str, list[str]], results_path: Path) -> bool:
    """Run each command in `steps`, also after a failure, and return whether all succeeded.

    The output goes to `results_path` line by line, so an interrupted run leaves its partial output.
    """
    # With CI set, the tests on real data fail if it is missing, instead of being skipped.
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    environment |= {
        "GTBENCH_SHARED": str(_get_shared_directory()),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "NO_COLOR": "1",
    }
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with results_path.open("w", encoding="utf-8") as file:

        def write_line(line: str) -> None:
            print(anonymize_text(line), file=file, flush=True)
            print(line, flush=True)

        write_line(heading)
        failed = [title for title, command in steps.items() if not _run_step(title, command, environment, write_line)]
        write_line(f"\nFAILED: {', '.join(failed)}" if failed else "\nAll passed.")
    return not failed


def _run_step(title: str, command: list[str], environment: dict[str, str], write_line: Callable[[str], None]) -> bool:
    """Run `command`, pass each line of its output to `write_line`, and return whether it succeeded."""
    write_line(f"\n== {title} ==")
    start = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, encoding="utf-8", errors="replace", **pipes) as process:
        for line in process.stdout:
            write_line(line.rstrip())
    write_line(f"{title}: exit status {process.returncode} after {time.monotonic() - start:.0f} s")
    return process.returncode == 0


def _get_shared_directory() -> Path:
    return Path(os.environ.get("GTBENCH_SHARED") or ROOT.parent / "shared").absolute()


def _has_real_data() -> bool:
    return (_get_shared_directory() / "data" / "arabidopsis").is_dir()


def _read_first_output_line(*command: str) -> str:
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).splitlines()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        return "unknown"


def _make_heading(files: dict[Path, list[str]]) -> str:
    from .machine import describe_machine

    # An unpacked copy may lie inside another repository.
    commit = _read_first_output_line("git", "--git-dir=.git", "describe", "--always", "--dirty")
    driver = _read_first_output_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    lines = [f"gtbench_torch, commit {commit}", describe_machine(), f"NVIDIA driver {driver}"]
    lines += [
        f"Skipped {path.name}, which needs {', '.join(extra_imports)}."
        for path, extra_imports in files.items()
        if extra_imports
    ]
    if not _has_real_data():
        lines.append("Skipped the epochs and the tests on real data: GTBENCH_SHARED has no data/arabidopsis.")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("gpu-results.txt"), help="the file to write")
    results_path = parser.parse_args().results
    if missing := find_missing_requirements():
        sys.exit("\n  ".join([f"Nothing was run. With {sys.executable}, these requirements are missing:", *missing]))
    files = find_cuda_test_files()
    # Most of the time goes into compiling kernels, which takes one core each.
    worker_count = min(len(os.sched_getaffinity(0)), _MAX_WORKER_COUNT)
    test_command = [
        "pytest",
        "-q",
        "-m",
        "cuda",
        "-n",
        str(worker_count),
        "--dist",
        "worksteal",
        "--tb=short",
        "--durations=5",
    ]
    test_command += ["-rs"]  # a summary of failures truncates paths, which `anonymize_text` would then miss
    test_command += [str(path) for path, extra_imports in files.items() if not extra_imports]
    python = [sys.executable, "-X", "faulthandler", "-m"]
    epoch = [*python, "benchmarks.epoch", "--device=cuda", "--dtype=bfloat16", "--measure", "time", "memory"]
    update = [*python, "benchmarks.update", "--device=cuda", "--updates=20", "--repeats=3"]
    # The main epoch runs first, so that an interrupted run includes it.
    steps = {}
    if _has_real_data():
        steps["Epoch"] = [*epoch, "--megabases=20"]
        steps["Epoch on contigs"] = [*epoch, "--strands=80", "--megabases=0.5"]
        steps["Epoch on long chromosomes"] = [*epoch, "--megabases=100"]
    steps |= {
        "Tests": [*python, *test_command],
        "Update": update,
        "Update of long rows": [*update, "--rows=8", "--length=500004"],
    }
    passed = run_steps(_make_heading(files), steps, results_path)
    print(f"The output is in {results_path}, without the names of your directories and host.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
