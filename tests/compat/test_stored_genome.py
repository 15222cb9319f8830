"""What was stored of a genome's epoch: a decoder, a reference, a `Stitched` with both, and the callback.

Commit b3eaaee wrote ``stored/1/genome.gz``, by calling `write`. It is never written again.
"""

import functools
import gzip
import io
import json
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_contains, pickle_round_trip
from own_families import OwnGeneMatch
from torch.utils.data import DataLoader
from torchmetrics import Metric

import gtbench_torch as gt
from gtbench_torch import simulate
from gtbench_torch.distributed import EvalSampler

FIXTURE_PATH = Path(__file__).parents[1] / "stored/1/genome.gz"
CONFIG = gt.LabelConfig.preset("tiberius")
SEQUENCE_LENGTH = 30_000
WINDOW_LENGTH = 8_000
TRACK = simulate.simulate_genome(SEQUENCE_LENGTH, seed=3)
DNA = simulate.simulate_dna(TRACK)
SIMULATION_CONFIG = simulate.CONFIG


def write_genome_files():
    """Write genome.fa and genes.gff3 to the working directory. Each gene also has an isoform without its last exon."""
    Path("genome.fa").write_text(f">chr1\n{''.join(np.array(list('ACGT'))[DNA])}\n>empty\nACGT\n")
    rows = []
    for index, gene in enumerate(gt.Annotation.from_labels(TRACK, SIMULATION_CONFIG, sequence="chr1").transcripts):
        for name, cds in ((f"g{index}.a", gene.cds), (f"g{index}.b", gene.cds[:-1])):
            if cds:
                rows.append(("mRNA", cds[0][0], cds[-1][1], f"ID={name};Parent=g{index}"))
                rows += [(kind, *part, f"Parent={name}") for part in cds for kind in ("exon", "CDS")]
    lines = (f"chr1\t.\t{kind}\t{start + 1}\t{end}\t.\t+\t0\t{tags}\n" for kind, start, end, tags in rows)
    Path("genes.gff3").write_text("".join(lines))


def make_windows():
    return gt.GenomeWindows("genome.fa", "genes.gff3", SIMULATION_CONFIG, length=WINDOW_LENGTH, sequences=["chr1"])


def generate_batches():
    for seed, batch in enumerate(DataLoader(make_windows(), batch_size=5)):
        scores = simulate.simulate_scores(batch["target"].flatten().numpy(), seed, margin=2.0)
        yield batch | {"preds": torch.from_numpy(scores).view(-1, WINDOW_LENGTH, 3)}


def make_metrics():
    """Return the metrics by name, as one program builds them in either release."""
    decoder = gt.Decoder(SIMULATION_CONFIG, min_intron=30, gene_penalty=2.0)
    reference = gt.read_annotation("genes.gff3")
    suite = functools.partial(gt.GeneStructureMetrics, SIMULATION_CONFIG, unit="gene")
    return {
        "decoder": suite("all", decoder=decoder, prefix="x_"),
        "decoder and details": suite(decoder=decoder, details=True),
        "reference": gt.Stitched(gt.RegionDiscovery(SIMULATION_CONFIG), reference),
        "both": gt.Stitched(suite("all", decoder=decoder, details=True, truncated="score"), reference),
        "both with keys": gt.Stitched(
            gt.GeneMatch(SIMULATION_CONFIG, decoder=decoder, key=["locus_f1", "gene_f1"]), reference
        ),
        "subclass": OwnGeneMatch(SIMULATION_CONFIG, decoder=decoder),
    }


def update_metric(metric):
    for batch in generate_batches():
        unused = (
            ()
            if isinstance(metric, gt.Stitched)
            else ("starts", "flipped", "n_windows", "window_index", "window_group", "genetic_code")
        )
        metric.update(**{name: value for name, value in batch.items() if name not in unused})
    return metric


def run_validation(callback, group):
    """Run a validation epoch with `callback`, with all rows in `group` if it is set, and return the logged values."""
    import lightning

    class Echo(lightning.LightningModule):
        def validation_step(self, batch, index):
            return batch | {"groups": group} if group else batch

    disabled_options = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], **disabled_options)
    logged = trainer.validate(Echo(), DataLoader(list(generate_batches()), batch_size=None), verbose=False)[0]
    del callback.log, callback.log_dict  # Lightning's, which lead to the model
    return logged


def make_used_callback(metric, group=None):
    """Return a callback for `metric` that has completed one validation epoch."""
    from gtbench_torch.lightning import GeneStructureCallback

    new_callback = GeneStructureCallback({group: metric} if group else metric)
    run_validation(new_callback, group)
    return new_callback


def make_other_objects():
    """Return the package's other picklable objects by name."""
    metric = update_metric(make_metrics()["both"])
    reference = gt.read_annotation("genes.gff3")
    report = metric.report()
    partial_annotation = gt.Annotation.from_labels([1, 1, 2, 1, 1, 0, 1, 1], SIMULATION_CONFIG)
    return {
        "Decoder": gt.Decoder(CONFIG, min_cds=3, splice_motifs=["GT-AG"], class_dim=-1, backend="torch"),
        "Annotation read": reference,
        "Annotation filtered": reference.longest_isoforms().renamed({"chr1": "1"}),
        "Annotation predicted": metric.predictions(),
        "Annotation cut": partial_annotation,
        "Transcript": partial_annotation.transcripts[0],
        "LabelTracks": reference.tracks(CONFIG, fine=True),
        "GenomeWindows": make_windows(),
        "EvalSampler": EvalSampler(range(5), 2, 1),
        "Report": report,
        "Table": gt.table({"model": report}),
        "Errors": report.errors(),
        "RoleTensor": report.transitions("spurious"),
        "Comparison": gt.compare(report, report, "locus_f1"),
        "Ratio": gt.Ratio(np.array(1), np.array(4)),
        "Hits": gt.Hits(1, 2, 3),
        "callback": make_used_callback(make_metrics()["both"]),
        "callback with groups": make_used_callback(make_metrics()["both with keys"], "fly"),
    }


def collect_outputs(value):
    """Return the user-visible results of `value` as JSON data."""
    return json.loads(json.dumps(_collect_raw_outputs(value)))


def _collect_raw_outputs(value):
    if isinstance(value, Metric):
        values = {key: float(scalar) for key, scalar in value.compute().items()}
        genes = _collect_raw_outputs(value.predictions()) if isinstance(value, gt.Stitched) else None
        return {"compute": values, "report": _collect_raw_outputs(value.report()), "genes": genes}
    if isinstance(value, gt.Transcript):
        names = "gene_id", "strand", "exons", "cds", "id", "sequence", "phase", "partial"
        return {name: getattr(value, name) for name in names}
    match type(value).__name__:
        case "Decoder":
            scores = torch.from_numpy(np.random.default_rng(0).normal(size=(1, 600, 15)))
            return {"settings": value.settings, "labels": value(scores, torch.from_numpy(DNA[None, :600])).tolist()}
        case "Annotation":
            levels = gt.compare_annotations(value, value)
            return {
                "names": value.sequence_names,
                "all": [*map(_collect_raw_outputs, value.transcripts)],
                "levels": levels,
            }
        case "LabelTracks":
            return value.labels("chr1", 0, SEQUENCE_LENGTH, "+").tolist()
        case "GenomeWindows":
            return [{name: np.asarray(column).tolist() for name, column in value[index].items()} for index in (1, -1)]
        case "Report":
            has_details = "precision_stderr" in json.dumps(value.to_dict())
            details = {"genes": value.per_gene, "errors": value.errors()} if has_details else {}
            return {"all": value.to_dict(), "decoder": value.decoder, **details}
        case "Errors":
            return {"columns": value, "bed": value.to_bed()}
        case "Table":
            return {"csv": value.to_csv(), "text": repr(value)}
        case "Comparison":
            return {name: getattr(value, name) for name in ("key", "difference", "low", "high", "p_value")}
        case "Ratio":
            return value.value(0.0)
        case "EvalSampler" | "Hits":
            return list(value)
        case "RoleTensor":
            return repr(value)
        case "GeneStructureCallback":
            group = "fly" if "val/fly" in value.reports else None
            genes = value.predictions(group)
            stored = {name: _collect_raw_outputs(report) for name, report in value.reports.items()}
            return {"stored": stored, "genes": _collect_raw_outputs(genes), "logged": run_validation(value, group)}
    raise TypeError(value)


@functools.cache
def read_fixtures():
    return pickle.loads(gzip.decompress(FIXTURE_PATH.read_bytes()))


def parametrize_names(kind):
    return pytest.mark.parametrize("name", read_fixtures()[kind] if FIXTURE_PATH.exists() else ())


@pytest.fixture(autouse=True)
def genome_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_genome_files()


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:::lightning")


@parametrize_names("metrics")
def test_metric_state_pickle_and_report_reproduce_stored_results(name):
    fixture = read_fixtures()["metrics"][name]
    loaded = make_metrics()[name]
    loaded.load_state_dict(torch.load(io.BytesIO(fixture["state"]), weights_only=True))
    unpickled = pickle.loads(fixture["pickle"])
    for metric in (loaded, unpickled, pickle_round_trip(unpickled)):
        assert_contains(collect_outputs(metric), fixture["outcome"])
    Path("report.json").write_bytes(fixture["report"])
    assert_contains(collect_outputs(gt.Report.load("report.json")), fixture["outcome"]["report"])


@parametrize_names("metrics")
def test_an_unpickled_metric_counts_like_a_new_one(name):
    metric = pickle.loads(read_fixtures()["metrics"][name]["pickle"])
    metric.reset()
    assert_contains(collect_outputs(update_metric(metric)), collect_outputs(update_metric(make_metrics()[name])))


@parametrize_names("others")
def test_non_metric_pickle_reproduces_results_and_can_be_repickled(name):
    pickled, expected = read_fixtures()["others"][name]
    value = pickle.loads(pickled)
    repickled = pickle_round_trip(value)
    if name.startswith("callback"):  # its next epoch is decoded as a new callback's is
        new = (
            make_used_callback(make_metrics()["both with keys"], "fly")
            if "groups" in name
            else make_used_callback(make_metrics()["both"])
        )
        expected = expected | {"logged": collect_outputs(new)["logged"]}
    assert_contains(collect_outputs(value), expected)
    assert_contains(collect_outputs(repickled), expected)


def test_separately_decoded_windows_keep_their_counts_after_new_updates():
    """Commit b3eaaee wrote ``stored/1/bare_joins.gz``, by calling `write_abutting_windows`."""
    state, expected = pickle.loads(gzip.decompress(FIXTURE_PATH.with_name("bare_joins.gz").read_bytes()))
    metric = make_metrics()["both"]
    new = add_abutting_windows(make_metrics()["both"], "chr1", flipped=True)
    metric.load_state_dict(state)
    assert_contains(collect_outputs(metric), expected)
    assert any("do not overlap at 5 of their joins" in note for note in metric.report().notes)
    genes = add_abutting_windows(metric, "chr1", flipped=True).predictions()
    assert [collect_outputs(gene) for gene in genes.transcripts if gene.strand == "+"] == expected["genes"]["all"]
    assert [gene for gene in genes.transcripts if gene.strand == "-"] == new.predictions().transcripts != []


def test_state_with_pending_scores_and_decoded_sequences_loads():
    """``stored/2/sequences.gz`` has a decoded plus strand and the minus strand's scores. See `write_sequences`."""
    state, expected = pickle.loads(gzip.decompress((FIXTURE_PATH.parents[1] / "2/sequences.gz").read_bytes()))
    metric = make_metrics()["both"]
    metric.load_state_dict(state)
    # Its minus strand has a target that the reference lacks, so only the levels are those that it has stored.
    assert_contains(
        collect_outputs(metric)["report"]["all"]["annotation_levels"], expected["report"]["all"]["annotation_levels"]
    )
    new = add_abutting_windows(
        add_abutting_windows(make_metrics()["both"], "chr1", flipped=False), "chr1", flipped=True
    )
    new_outputs = collect_outputs(new)
    for key in ("locus_best_f1", "locus_average_precision"):  # its decoded strand was stored without confidences
        assert metric.compute()[key].isnan()
        del new_outputs["compute"][key], new_outputs["report"]["all"]["scalars"][key]
    assert_contains(collect_outputs(metric), new_outputs)
    add_abutting_windows(metric, "chr1", flipped=False)  # its fingerprints show that these are repeats
    assert collect_outputs(metric)["genes"] == expected["genes"]


def write_sequences():
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_genome_files()
        (metric := add_abutting_windows(make_metrics()["both"], "chr1", flipped=False)).compute()
        metric.drop_scores()
        add_abutting_windows(metric, "chr1", flipped=True).persistent(True)
        stored = pickle.dumps((metric.state_dict(), collect_outputs(metric)))
    (FIXTURE_PATH.parents[1] / "2/sequences.gz").write_bytes(gzip.compress(stored, mtime=0))


def add_abutting_windows(metric, name, flipped):
    """Update `metric` with six windows of the sequence `name` that do not overlap, and return it."""
    tracks = simulate.simulate_scores(TRACK, margin=2.0), TRACK, DNA
    preds, target, dna = (torch.from_numpy(track).unflatten(0, (6, -1)) for track in tracks)
    starts = (
        range(SEQUENCE_LENGTH - 1, 0, -SEQUENCE_LENGTH // 6)
        if flipped
        else range(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH // 6)
    )
    metric.update(preds, target, dna=dna, ids=name, starts=starts, flipped=flipped)
    return metric


def write_abutting_windows():
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_genome_files()
        (metric := add_abutting_windows(make_metrics()["both"], "chr1", flipped=False)).persistent(True)
        stored = pickle.dumps((metric.state_dict(), collect_outputs(metric)))
    FIXTURE_PATH.with_name("bare_joins.gz").write_bytes(gzip.compress(stored, mtime=0))


def _make_metric_fixture(metric):
    update_metric(metric).persistent(True)
    torch.save(metric.state_dict(), state := io.BytesIO())
    metric.report().save("report.json")
    report = Path("report.json").read_bytes()
    return {
        "state": state.getvalue(),
        "pickle": pickle.dumps(metric),
        "report": report,
        "outcome": collect_outputs(metric),
    }


def write_fixtures():
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_genome_files()
        objects = make_other_objects()
        objects["GenomeWindows"]._genome.path = Path("genome.fa")  # so that the tests may put the file anywhere
        fixtures = {
            "metrics": {name: _make_metric_fixture(metric) for name, metric in make_metrics().items()},
            "others": {name: (pickle.dumps(value), collect_outputs(value)) for name, value in objects.items()},
        }
    FIXTURE_PATH.write_bytes(gzip.compress(pickle.dumps(fixtures), mtime=0))
