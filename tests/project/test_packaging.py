"""The wheel, its metadata and the pinned versions."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from gtbench_torch._cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # Built from a copy, so that the checkout gets no build directory and stale build files cannot enter the wheel.
    source = tmp_path_factory.mktemp("source")
    for directory in ("gtbench_torch", "benchmarks", "tests"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


@pytest.fixture(scope="module")
def distribution(wheel):
    directory = next(path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    return importlib.metadata.PathDistribution(directory)


def test_wheel_contains_exactly_the_package_files(wheel):
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("gtbench_torch/**/*.py")}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == modules | {
        "gtbench_torch/py.typed",
        "gtbench_torch/__init__.pyi",
        "gtbench_torch/_page/page.html.jinja",
    }
    assert any(name.endswith("/LICENSE") for name in wheel.namelist())


def test_the_wheel_installs_the_command(distribution):
    assert distribution.entry_points.select(group="console_scripts")["gtbench"].load() is main


def test_package_works_without_writable_cache_directory(wheel, tmp_path):
    """Regular files block the cache directories, because permissions do not restrict a test that runs as root."""
    wheel.extractall(tmp_path)
    for package in tmp_path.glob("gtbench_torch/_ops/**/__init__.py"):
        blocked = package.with_name("__pycache__")
        blocked.touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    program = (
        "import torch, gtbench_torch as g; labels = torch.tensor([[0, 1, 0]]);"
        "metric = g.RegionDiscovery(g.LabelConfig(background_label=0, exon_label=1), backend='numba');"
        "metric.update(labels, labels); print(g.__file__, metric.tp.tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert output.strip() == f"{tmp_path / 'gtbench_torch/__init__.py'} [1, 1, 1, 1]"
    assert not list(tmp_path.rglob("*.nbc"))


def read_pins(file):
    """Return the version of each package in the constraints file ``file``, whatever its environment marker."""
    lines = (ROOT / file).read_text().splitlines()
    return dict(line.partition(" ;")[0].split("==") for line in lines if line and not line.startswith("#"))


def test_the_pins_cover_the_requirements(distribution):
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["dependency-groups"]
    group_requirements = [entry for group in groups.values() for entry in group if isinstance(entry, str)]
    pins = read_pins("constraints.txt")
    python_version = (ROOT / ".python-version").read_text().strip()
    environment = {"python_version": python_version, "sys_platform": "linux"}
    environments = [environment | {"extra": extra} for extra in distribution.metadata.get_all("Provides-Extra")]
    for requirement in map(Requirement, distribution.requires + group_requirements):
        if requirement.marker is None or any(map(requirement.marker.evaluate, environments)):
            assert pins[requirement.name] in requirement.specifier, "run make constraints"


def test_wheel_supports_python_3_12(distribution):
    assert distribution.metadata["Requires-Python"] == ">=3.12"


def merge_declared_specifiers(distribution):
    specifiers = defaultdict(SpecifierSet)
    for requirement in map(Requirement, distribution.requires):
        specifiers[requirement.name] &= requirement.specifier
    return dict(specifiers)


def test_tested_minimum_versions_equal_declared_ones(distribution):
    tested = read_pins("constraints-floors.txt")
    declared = merge_declared_specifiers(distribution)
    del declared["triton"]
    for name, specifier in declared.items():
        upper_bound = "<26," if name == "pyarrow" else ""  # the first that fails to import beside NumPy 1
        assert specifier == upper_bound + ">={}.{}".format(*tested[name].split(".")), name


def test_extras_accept_versions_pinned_by_gene_finders(distribution):
    declared = merge_declared_specifiers(distribution)
    for name, version in {"torch": "2.7.1", "triton": "3.3.1", "numpy": "1.26.4"}.items():
        assert version in declared[name], name
