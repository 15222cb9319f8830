"""Fixtures for the whole suite: the shared data, and each back end on each device that it runs on."""

import gc
import importlib
import os
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from helpers import ENGINES, Engine
from hypothesis import HealthCheck, settings

from gtbench_torch._limits import LIMITS
from gtbench_torch._ops import numba_compile

# Threaded tensor operations are slow where cores are shared, and these inputs are small.
torch.set_num_threads(1)
# With an empty cache, Numba's line on stderr would turn up in whichever test is the first to need a kernel.
numba_compile._has_printed_notice = True

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, print_blob=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

#: Workers take these files first and in this order, so that none is left alone with a long one at the end.
#: The first needs no Numba, so only one worker fills Numba's cache.
SLOWEST_TEST_FILES = [
    "triton", "expected", "properties", "interface", "packaging", "examples", "kernels", "notebooks",
    "triton_decoding", "real_epoch", "lightning", "lightning_groups", "early_decoding", "whole_sequences",
    "kept_scores",
]  # fmt: skip


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--triton", metavar="VERSION", help="stop unless this is the Triton that is imported")


def pytest_configure(config: pytest.Config) -> None:
    if (expected_version := config.getoption("triton")) and (
        actual_version := importlib.import_module("triton").__version__
    ) != expected_version:
        raise pytest.UsageError(f"Triton {actual_version} is in use, not {expected_version}")
    config.option.loadscopereorder = False  # or pytest-xdist starts with the files that have the most tests
    # Imports, the reference and the simulator make many small objects, and each collection would search all of torch.
    gc.set_threshold(50_000)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    priorities = {f"test_{name}.py": index for index, name in enumerate(SLOWEST_TEST_FILES)}
    items.sort(key=lambda item: priorities.get(item.path.name, len(priorities)))


def pytest_collection_finish() -> None:
    gc.freeze()


def pytest_unconfigure() -> None:
    gc.unfreeze()  # or Triton 3.9 reports its frozen objects as leaks


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def restore_limits() -> Iterator[None]:
    """Let a test assign to the fields of `LIMITS`."""
    saved_values = dict(vars(LIMITS))
    yield
    vars(LIMITS).update(saved_values)


@pytest.fixture(scope="session")
def shared() -> Path:
    """The directory of real data and expected values, which is not part of the repository."""
    directory = Path(os.environ.get("GTBENCH_SHARED") or Path(__file__).resolve().parents[2] / "shared")
    if not (directory / "expected").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no test data in {directory}; point GTBENCH_SHARED to it")
    return directory


@pytest.fixture(
    params=[pytest.param(e, id=e.name, marks=[pytest.mark.cuda] if e.device == "cuda" else []) for e in ENGINES],
)
def engine(request: pytest.FixtureRequest) -> Iterator[Engine]:
    """Each back end on each device. Triton's device on the CPU is a simulated GPU."""
    if request.param.backend == "triton":
        pytest.importorskip("triton")
    with request.param.running():
        yield request.param
