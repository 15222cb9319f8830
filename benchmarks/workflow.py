"""Time the calls around an epoch on a simulated genome of human size, beside gffread. Each is a separate process."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from .annotations import run_program
from .data import CORE_FAMILIES, DATA_DIRECTORY
from .machine import describe_machine
from .peer import find_interpreter, load_real_cases, run_metric, run_peer
from .simulated_genome import HUMAN_GENE_COUNT, write_genome_files
from .timing import parse_positive_int
from .workflow_cases import CASES

ROOT = Path(__file__).parents[1]
#: Runs `workflow_cases` of this checkout with the package of the checkout in the first argument.
_CASE_PROGRAM = f"""
import sys
sys.path.insert(0, sys.argv.pop(1))
import gtbench_torch
sys.path[0] = {str(ROOT)!r}
from benchmarks.workflow_cases import main
main()
"""
_DNA_CASES = {"write_proteins", "GenomeWindows, first item"}
_PEER_REPEATS = 5
_ROW_FORMAT = "{:<34}{:>8}{:>8}{:>10}{:>9}{:>9}{:>8}"


def measure_case(case: str, checkout: Path, input_directory: Path, output_directory: Path) -> tuple[float, float]:
    """Return the CPU seconds and the extra peak MB of `case` with the package in `checkout`."""
    output_directory.mkdir(exist_ok=True)
    _, output = run_program(sys.executable, "-c", _CASE_PROGRAM, checkout, case, input_directory, output_directory)
    seconds, megabytes = map(float, output.split())
    return seconds, megabytes


def print_peer_rows(peer_python: str) -> None:
    """Print the speed-up of the core families over gene-calling-benchmark for each real predictor."""
    if not (directory := DATA_DIRECTORY / "bend_genes").is_dir():
        print(f"Skipped the core families: {directory} does not exist. Set GTBENCH_SHARED.")
        return
    for case in load_real_cases(directory):
        peer = run_peer(peer_python, case, CORE_FAMILIES, _PEER_REPEATS)
        seconds, differences = run_metric(case, CORE_FAMILIES, "auto", "cpu", _PEER_REPEATS, peer["results"])
        if differences:
            sys.exit("\n".join(differences))
        print(
            f"core families, {case.name}: {seconds * 1e3:.1f} ms of wall time, "
            f"{peer['seconds'] / seconds:.0f} times as fast as gene-calling-benchmark"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workflow", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {'; '.join(CASES)}")
    parser.add_argument("--genes", type=parse_positive_int, default=HUMAN_GENE_COUNT, help="each has 12.5 isoforms")
    parser.add_argument("--repeats", type=parse_positive_int, default=1, help="timed runs; the shortest is printed")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="also time the package in this directory")
    parser.add_argument(
        "--inputs", type=Path, metavar="DIRECTORY", help="keep the simulated files here, and reuse them"
    )
    parser.add_argument("--peer-python", type=find_interpreter, help="also time gene-calling-benchmark in this Python")
    args = parser.parse_args()
    if unknown_cases := [case for case in args.cases if case not in CASES]:
        parser.error(f"{unknown_cases[0]!r} is not a case; see --help")
    if args.against and not (args.against / "gtbench_torch").is_dir():
        parser.error(f"--against {args.against} contains no gtbench_torch")
    if shutil.which("gffread") is None:
        parser.error("gffread is not an executable")
    return args


def main() -> None:
    args = parse_arguments()
    cases = args.cases or list(CASES)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        inputs = (args.inputs or Path(directory)) / f"{args.genes}-genes"
        files = write_genome_files(inputs, args.genes, has_dna=not _DNA_CASES.isdisjoint(cases))
        baseline = min(run_program("gffread", files.reference, "-o", os.devnull)[0] for _ in range(3))
        print(f"{args.genes:,} genes. gffread converts the reference in {baseline:.2f} s of CPU time.\n")
        print(
            _ROW_FORMAT.format(
                "call", "CPU s", "MB", "× gffread", *(("other s", "other MB", "× other") if args.against else [""] * 3)
            )
        )
        checkouts = [ROOT, args.against.absolute()] if args.against else [ROOT]
        for case in cases:
            rounds = [
                [measure_case(case, path, inputs, Path(directory, str(index))) for index, path in enumerate(checkouts)]
                for _ in range(args.repeats)
            ]
            (seconds, megabytes), *others = map(min, zip(*rounds, strict=True))
            cells = [f"{seconds:.2f}", f"{megabytes:,.0f}", f"{seconds / baseline:.3f}"]
            for other_seconds, other_megabytes in others:
                cells += [f"{other_seconds:.2f}", f"{other_megabytes:,.0f}", f"{seconds / other_seconds:.3f}"]
            print(_ROW_FORMAT.format(case, *cells, "", "", ""), flush=True)
    if args.peer_python:
        print_peer_rows(args.peer_python)


if __name__ == "__main__":
    main()
