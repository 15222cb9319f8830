"""The calls that `workflow` times. Run as a program, it times one of them, and prints its CPU seconds and its MB.

Each case prepares its inputs and returns the call. All are public, so that another checkout can run them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import pyarrow.compute  # noqa: F401 (or the reader would import it during a call)

from gtbench_torch import GenomeWindows, LabelConfig, Report, compare, evaluate, plots, read_annotation, table

from .memory import ExtraMemory
from .simulated_genome import GenomeFiles

Call = Callable[[], object]
CONFIG = LabelConfig.preset("tiberius")


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The files of a simulated genome, and a directory for the files that this checkout writes."""

    files: GenomeFiles
    output_directory: Path

    def get_report_path(self, index: int = 0) -> Path:
        """Return the saved report of the prediction `index`. It is written on first use."""
        if not (path := self.output_directory / f"report{index}.json").exists():
            evaluate(self.files.predictions[index], self.files.reference).save(path)
        return path

    def load_reports(self) -> dict[str, Report]:
        return {name: Report.load(self.get_report_path(index)) for index, name in enumerate(("first", "second"))}


def prepare_write(inputs: Inputs, name: str) -> Call:
    annotation = read_annotation(inputs.files.reference)
    return lambda: annotation.write(inputs.output_directory / name)


def prepare_save(inputs: Inputs) -> Call:
    report = evaluate(inputs.files.predictions[0], inputs.files.reference)
    return lambda: report.save(inputs.output_directory / "saved.json")


def prepare_load(inputs: Inputs) -> Call:
    path = inputs.get_report_path()
    return lambda: Report.load(path)


def prepare_compare(inputs: Inputs, key: str, earlier_key: str | None = None) -> Call:
    first, second = inputs.load_reports().values()
    if earlier_key is not None:
        compare(first, second, earlier_key)
    return lambda: compare(first, second, key)


def prepare_command(*arguments: object) -> Call:
    from gtbench_torch._cli import main

    return lambda: main(list(map(str, arguments)))


def prepare_tracks(inputs: Inputs) -> Call:
    annotation = read_annotation(inputs.files.reference)
    return lambda: annotation.tracks(CONFIG, fine=True).labels("chr1", 0, 200_000, "+")


def prepare_windows(inputs: Inputs) -> Call:
    annotation = read_annotation(inputs.files.reference)
    return lambda: GenomeWindows(inputs.files.fasta, annotation, CONFIG, length=16_384)[0]


def prepare_proteins(inputs: Inputs) -> Call:
    annotation = read_annotation(inputs.files.reference)
    return lambda: annotation.write_proteins(inputs.output_directory / "proteins.fa", inputs.files.fasta)


def bind_report(call: Callable[[Report], object]) -> Callable[[Inputs], Call]:
    """Return a case that applies `call` to a loaded report."""

    def prepare(inputs: Inputs) -> Call:
        report = Report.load(inputs.get_report_path())
        return lambda: call(report)

    return prepare


def bind_reports(call: Callable[[dict[str, Report]], object]) -> Callable[[Inputs], Call]:
    """Return a case that applies `call` to the loaded reports of both predictions."""

    def prepare(inputs: Inputs) -> Call:
        reports = inputs.load_reports()
        return lambda: call(reports)

    return prepare


def render_figures(reports: dict[str, Report]) -> None:
    for figure in plots.plot_all(reports).values():
        figure.savefig(io.BytesIO(), format="png")


CASES: dict[str, Callable[[Inputs], Call]] = {
    "read_annotation": lambda inputs: lambda: read_annotation(inputs.files.reference),
    "write GFF3": lambda inputs: prepare_write(inputs, "written.gff3"),
    "write GTF": lambda inputs: prepare_write(inputs, "written.gtf"),
    "write_proteins": prepare_proteins,
    "tracks, first window": prepare_tracks,
    "GenomeWindows, first item": prepare_windows,
    "evaluate": lambda inputs: lambda: evaluate(inputs.files.predictions[0], inputs.files.reference),
    "Report.save": prepare_save,
    "Report.load": prepare_load,
    "compare": lambda inputs: prepare_compare(inputs, "locus_f1"),
    "compare, a further key": lambda inputs: prepare_compare(inputs, "exon_f1", "locus_f1"),
    "compare, a key of another family": lambda inputs: prepare_compare(inputs, "gene_f1", "locus_f1"),
    "table": bind_reports(table),
    "errors": bind_report(lambda report: report.errors()),
    "breakdown": bind_report(lambda report: report.breakdown("exon_count")),
    "worst": bind_report(lambda report: report.worst()),
    "per_sequence": bind_report(lambda report: report.per_sequence),
    "to_dict": bind_report(lambda report: report.to_dict()),
    "plot_all": bind_reports(render_figures),
    "plot_tracks": bind_reports(lambda reports: plots.plot_tracks(reports, gene="GENE00000000007")._repr_png_()),
    "gtbench score --html": lambda inputs: prepare_command(
        "score",
        *("--target", inputs.files.reference, "--pred", inputs.files.predictions[0]),
        *("--html", inputs.output_directory / "report.html"),
    ),
}


def main() -> None:
    case, input_directory, output_directory = sys.argv[1:]
    warnings.simplefilter("ignore", UserWarning)
    call = CASES[case](Inputs(GenomeFiles.in_directory(Path(input_directory)), Path(output_directory)))
    memory = ExtraMemory()
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        start = time.process_time()
        call()
        seconds = time.process_time() - start
    print(seconds, memory.get_peak_megabytes())


if __name__ == "__main__":
    main()
