"""Run ``gtbench`` and gffread, and read what they write."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from gtbench_torch._cli import main


def run_gtbench(flags):
    return main(shlex.split(flags))


def read_proteins(path):
    records = (record.split("\n") for record in Path(path).read_text().split(">")[1:])
    return {lines[0].split()[0]: "".join(lines[1:]) for lines in records}


def run_gffread(flags):
    if not shutil.which("gffread"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs gffread")
    return subprocess.run(["gffread", *flags.split()], capture_output=True, text=True, check=True)
