"""Draw the README's images from the demo's data: ``python docs/images/make.py``."""

from pathlib import Path

from gtbench_torch import Report, compare, plots
from gtbench_torch._cli.demo import compute_demo_reports, simulate_demo_genome, simulate_model_scores

OUTPUT_DIRECTORY = Path(__file__).parent


def select_example_gene(reports: dict[str, Report]) -> str:
    """Return the id of the shortest gene with four or more exons that is correct only in ``reports["decoded"]``."""
    model_report = reports["decoded"]
    baselines = (report for report in reports.values() if report is not model_report)
    gene_ids = set.intersection(*(set(compare(model_report, baseline, "locus_f1").only_in_a) for baseline in baselines))
    genes = model_report.per_gene
    rows = [row for row, count in enumerate(genes["exon_count"]) if count >= 4 and genes["gene_id"][row] in gene_ids]
    return genes["gene_id"][min(rows, key=genes["length"].__getitem__)]


if __name__ == "__main__":
    target, dna = simulate_demo_genome()
    reports = compute_demo_reports(target, dna, simulate_model_scores(target))
    plots.plot_transcript_classes(reports).savefig(OUTPUT_DIRECTORY / "transcript-classes.png")
    plots.plot_tracks(reports, gene=select_example_gene(reports)).savefig(OUTPUT_DIRECTORY / "tracks.png")
