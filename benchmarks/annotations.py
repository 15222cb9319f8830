"""Time the comparison of two annotation files against gffcompare. Each run is a separate process."""

import argparse
import gzip
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .data import DATA_DIRECTORY
from .machine import describe_machine
from .timing import parse_positive_int, print_ratio

#: Under $GTBENCH_SHARED/data.
REAL_FILES = {
    "RefSeq's GFF3": "annotation_styles/refseq_ador.gff3.gz",
    "FlyBase's GFF3": "genomes/fly_2L/flybase.gff3.gz",
    "BRAKER's GTF": "arabidopsis/braker.gtf.gz",
}
#: For each ``terminal_tolerance``, the equivalent flags of gffcompare.
GFFCOMPARE_FLAGS = {0: "--strict-match -e 0", 3: "--strict-match -e 3", 100: "--strict-match", "any": ""}
#: Prints the CPU time of the call alone. Arrow is imported first, or the reader would import it during the call.
_COMPARE_PROGRAM = """
import sys, time
import pyarrow.compute
from gtbench_torch import compare_annotations
preds, target, tolerance = sys.argv[1:]
start = time.process_time()
compare_annotations(preds, target, terminal_tolerance=tolerance if tolerance == "any" else int(tolerance))
print(time.process_time() - start)
"""


def write_gtf(path: Path, line_count: int, error_rate: float) -> None:
    """Write about `line_count` lines of Ensembl-style genes with two isoforms each, on 20 chromosomes.

    A fraction `error_rate` of the exons ends 3 bases late.
    """
    gene_rng = random.Random(0)
    error_rng = random.Random(1)
    ends = dict.fromkeys(range(1, 21), 1)
    with path.open("w") as file:
        for gene in range(line_count):
            chromosome = gene_rng.choice(list(ends))
            strand = gene_rng.choice("+-")
            exons = []
            ends[chromosome] += gene_rng.randint(1_000, 200_000)
            for _ in range(gene_rng.randint(1, 14)):
                start = ends[chromosome] + gene_rng.randint(80, 8_000)
                ends[chromosome] = start + gene_rng.randint(50, 300)
                exons.append((start, ends[chromosome] + 3 * (error_rng.random() < error_rate)))
            for isoform, isoform_exons in enumerate((exons, exons[:1] + exons[2:])):
                transcript_attributes = f'gene_id "G{gene:09}"; gene_version "3"; '
                transcript_attributes += f'transcript_id "T{gene:09}.{isoform}"; gene_name "N{gene}";'
                rows = [
                    ("transcript", isoform_exons[0][0], isoform_exons[-1][1]),
                    *((kind, *exon) for exon in isoform_exons for kind in ("exon", "CDS")),
                ]
                for row, (kind, start, end) in enumerate(rows):
                    attributes = f'{transcript_attributes} exon_number "{(row + 1) // 2}"; tag "basic";'
                    print(chromosome, "sim", kind, start, end, ".", strand, ".", attributes, sep="\t", file=file)
                line_count -= len(rows)
            if line_count <= 0:
                return


def write_copies(path: Path, source_path: Path, line_count: int) -> None:
    """Write the rows of `source_path` to `path` repeatedly, with new ids, until there are `line_count` or more."""
    with gzip.open(source_path, "rt") as file:
        rows = [row for row in file if row.count("\t") >= 8 and not row.startswith("#")]
    id_pattern = re.compile(r'\b(ID=|Parent=|transcript_id "|gene_id ")|(?<=\d),(?=FBtr)|\t(?=g[\d.t]+$)')
    with path.open("w") as file:
        for copy in range(-(-line_count // len(rows))):
            file.writelines(f"{copy}_" + id_pattern.sub(rf"\g<0>{copy}_", row) for row in rows)


def run_program(*command: object) -> tuple[float, str]:
    """Run `command`, and return its CPU time over all threads and its standard output."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.returncode:
        raise SystemExit(f"{command[0]} failed:\n{process.stderr}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, process.stdout


def measure_gffcompare_seconds(gffcompare: Path | None, preds: Path, target: Path, flags: str) -> float:
    """Return the CPU time of `gffcompare`, or if it is None twice the time that gffread takes to read both files."""
    if gffcompare:
        output = target.with_name("compared")
        return run_program(gffcompare, "-T", "--no-merge", *flags.split(), "-r", target, "-o", output, preds)[0]
    return 2 * sum(run_program("gffread", path, "-o", os.devnull)[0] for path in (preds, target))


def time_comparison(case: str, preds: Path, target: Path, args: argparse.Namespace) -> None:
    """Print for each tolerance the shortest CPU time of `compare_annotations`, which alternates with the baseline."""
    baseline = "gffcompare" if args.gffcompare else "twice gffread"
    for tolerance, flags in GFFCOMPARE_FLAGS.items():
        baseline_seconds = []
        seconds = []
        for _ in range(args.repeats):
            baseline_seconds.append(measure_gffcompare_seconds(args.gffcompare, preds, target, flags))
            seconds.append(float(run_program(sys.executable, "-c", _COMPARE_PROGRAM, preds, target, tolerance)[1]))
        print_ratio(f"{case}, tolerance {tolerance}", min(seconds), baseline, min(baseline_seconds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.annotations", description=__doc__)
    parser.add_argument("--lines", type=parse_positive_int, default=250_000, help="rows in each file")
    parser.add_argument("--repeats", type=parse_positive_int, default=5, help="timed runs; the shortest is printed")
    parser.add_argument(
        "--gffcompare",
        type=lambda text: Path(text).absolute(),
        metavar="PATH",
        help="the executable; without it, the baseline is twice the time that gffread takes to read both files",
    )
    args = parser.parse_args()
    if shutil.which(args.gffcompare or "gffread") is None:
        parser.error(f"{args.gffcompare or 'gffread'} is not an executable; set --gffcompare to gffcompare's path")
    print(describe_machine(), "CPU times of compare_annotations, without imports\n", sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        target, preds, copies = (Path(directory, name) for name in ("target.gtf", "preds.gtf", "copies.gff"))
        write_gtf(target, args.lines, error_rate=0)
        write_gtf(preds, args.lines, error_rate=0.05)
        time_comparison("Simulated GTF", preds, target, args)
        for name, relative_path in REAL_FILES.items():
            if (path := DATA_DIRECTORY / relative_path).exists():
                write_copies(copies, path, args.lines)
                time_comparison(f"{name} against itself", copies, copies, args)
            else:
                print(f"Skipped {name}: {path} does not exist.")
        seconds, _ = run_program(sys.executable, "-m", "gtbench_torch", "score", "--target", target, "--pred", preds)
    print(f"\ngtbench score on the simulated files, with its imports and the families: {seconds:.1f} s")


if __name__ == "__main__":
    main()
