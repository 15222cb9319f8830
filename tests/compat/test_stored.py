"""What users stored or wrote with an earlier release keeps working.

Each directory of ``stored`` holds one format version, and its files are never rewritten. Commit 618d89f wrote ``1``,
and commit b3eaaee, whose classes were in other modules, ``1/b3eaaee``. ``2`` and ``3`` have new state versions. For a
new version, run this file with the name of a new directory: it writes the files that the directory lacks.
"""

import dataclasses
import functools
import gzip
import importlib
import inspect
import io
import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import assert_contains, pickle_round_trip
from subjects import CONFIG, NAMES, PREDS, TARGET, build_subject, make_subject_batch, make_updated_subject, to_floats
from torchmetrics import Metric, MetricCollection

import gtbench_torch
from gtbench_torch import EvalMetrics, LabelConfig, Report, compare, compare_annotations, evaluate, read_annotation

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
VERSIONS = ["1", "2", "3"]
PICKLE_VERSIONS = [*VERSIONS, "1/b3eaaee"]
FAMILIES = [
    "REGION_DISCOVERY", "STRUCTURAL_COHERENCE", "STATE_TRANSITIONS", "GENE_MATCH", "NUCLEOTIDE_CLASSIFICATION",
    "BOUNDARY_EXACTNESS", "INDEL", "PHASE_DRIFT", "DIAGNOSTIC_DEPTH",
]  # fmt: skip
CASES = {
    "totals": ("GeneStructureMetrics", {"metrics": FAMILIES}),
    "details": ("GeneStructureMetrics", {"metrics": FAMILIES, "details": True, "unit": "gene", "truncated": "score"}),
    "stitched": ("Stitched", {"metrics": FAMILIES}),
    "single": ("StructuralCoherence", {"infer_introns": True, "ignore_index": -100}),
}
#: What ``"all"`` stands for grows from release to release.
CASES_OF_ALL = {
    "totals": ("GeneStructureMetrics", {"metrics": "all"}),
    "details": ("GeneStructureMetrics", {"metrics": "all", "details": True}),
    "stitched": ("Stitched", {"metrics": "all"}),
    "stitched details": ("Stitched", {"metrics": "all", "details": True}),
}
TWO_STRANDS = dataclasses.replace(CONFIG, reverse_strand=LabelConfig(background_label=0, cds_label=3, intron_label=4))
HYPERPARAMETERS = {"labels": CONFIG, "both": TWO_STRANDS, "preset": LabelConfig.preset("tiberius"), "rate": 0.1}
PUBLIC_MODULES = ["gtbench_torch", "gtbench_torch.distributed", "gtbench_torch.lightning", "gtbench_torch.plots"]


@pytest.fixture(autouse=True)
def force_sequence_resampling(monkeypatch, request):
    """Version 1's standard errors are over sequences, however few. test_loci.py has a stored report by locus."""
    if request.node.callspec.params.get("version", "1") == "1":
        monkeypatch.setattr("gtbench_torch._engine.loci.MIN_RESAMPLED_SEQUENCES", 0)


def get_upgrade_options(version):
    """Return the options that the changelog tells a program of `version` to pass, to keep its results."""
    return {"unit": "sequence"} if version == "1" else {}


def read_stored_file(version, file):
    return gzip.decompress((STORED_DIRECTORY / version / file).read_bytes())


@functools.cache
def read_pickles(version):
    """Return, by name, an object's pickle and its stored result of `outcome`."""
    return pickle.loads(read_stored_file(version, "pickles.gz"))


def collect_outputs(value):
    """Return the user-visible results of `value` as plain data. A metric is also updated, reset and updated again."""
    class_name = type(value).__name__
    if isinstance(value, Metric | MetricCollection):
        stored = _collect_metric_results(value)
        value.update(**make_subject_batch(class_name, 0, 7))
        continued = _collect_metric_results(value)
        value.reset()
        value.update(**make_subject_batch(class_name, 7, 12))
        return {
            "class": class_name,
            "stored": stored,
            "continued": continued,
            "after reset": _collect_metric_results(value),
        }
    match class_name:
        case "LabelConfig":
            return {"repr": repr(value), "label_names": value.label_names}
        case "EvalMetrics":
            return {"name": value.name, "is the member": value is EvalMetrics[value.name]}
        case "Report":
            return value.to_dict()
        case "Comparison":
            return {name: getattr(value, name) for name in ("key", "difference", "low", "high", "p_value")}
        case "Annotation":
            levels = compare_annotations(value, value)
            return {"names": value.sequence_names, "levels": levels, "tracks": collect_outputs(value.tracks(CONFIG))}
        case "LabelTracks":
            return {"left_out": value.left_out, **{side: value.labels("chr1", 0, 90, side).tolist() for side in "+-"}}
        case "GeneStructureCallback":
            stored = {name: collect_outputs(report) for name, report in value.reports.items()}
            return {"stored": stored, "logged": _run_validation(value, 0, 7)}
    raise TypeError(class_name)


def _collect_metric_results(metric):
    values = metric.compute()
    members = list(metric.values()) if isinstance(metric, MetricCollection) else [metric]
    reports = [member.report() for member in members]
    return {
        "compute": to_floats(values) if isinstance(values, dict) else float(values),
        "higher_is_better": [member.higher_is_better for member in members],
        "reports": [report.to_dict() for report in reports],
    }


def _run_validation(callback, first, stop):
    """Run a validation epoch with `callback` on the rows from `first` to `stop`, and return the logged values."""
    import lightning

    class Echo(lightning.LightningModule):
        def validation_step(self, rows, index):
            return rows

    disabled_options = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], **disabled_options)
    rows = torch.utils.data.DataLoader([make_subject_batch("rows", first, stop)], batch_size=None)
    return trainer.validate(Echo(), rows, verbose=False)[0]


def describe_interface():
    """Return the parameters of each public name and of each public class member, by qualified name."""
    members = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        members |= {f"{module.__name__}:{name}": getattr(module, name) for name in module.__all__}
    classes = {name: member for name, member in members.items() if inspect.isclass(member)}
    annotation = _make_annotation()
    classes |= {"Annotation": type(annotation), "LabelTracks": type(annotation.tracks(CONFIG))}
    for name, cls in classes.items():
        members |= {f"{name}.{member}": getattr(cls, member) for member in dir(cls) if not member.startswith("_")}
    # Reports and members of EvalMetrics are not made by their users. Nor is an Annotation, which takes a private table.
    return {
        name: [] if member in (Report, EvalMetrics) else _describe_parameters(member)
        for name, member in members.items()
    } | {"gtbench_torch:Annotation": None}


def _describe_parameters(member):
    if not str(getattr(member, "__module__", "")).startswith("gtbench_torch"):
        return None  # a property, a value, or a method of another package
    if not callable(member) or (inspect.isclass(member) and issubclass(member, Warning)):
        return []
    return [
        {
            "name": parameter.name,
            "positional": parameter.kind is not parameter.KEYWORD_ONLY,
            "needed": parameter.default is parameter.empty,
        }
        for parameter in inspect.signature(member).parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def run_legacy_program(**upgrade_options):
    """Run calls written for an earlier release, with the options that its signatures left to ``**options``."""
    common_options = {
        "ignore_index": -100, "class_dim": 1, "merge_roles": None, "infer_introns": True, "details": True,
        "backend": "torch", "zero_division": 1.0,
    }  # fmt: skip
    metric_options = {
        "key": None,
        "prefix": "x_",
        "sync_on_compute": False,
        "process_group": None,
        "dist_sync_fn": None,
    }
    gene_options = {"terminal_tolerance": 3, "truncated": "score"}
    chain_options = {"intron_chain": False, "unit": "gene", "truncated": "score"}
    options_by_metric = {
        "GeneMatch": gene_options,
        "StructuralCoherence": chain_options,
        "GeneStructureMetrics": gene_options | chain_options,
    }
    scores = torch.nn.functional.one_hot(PREDS).movedim(-1, 1).float()
    options_by_metric["Stitched"] = upgrade_options
    results = {}
    for name in NAMES:
        metric = build_subject(name, **common_options, **metric_options, **options_by_metric.get(name, {}))
        metric.update(
            **make_subject_batch(name, 15, 21) | {"preds": scores[15:], "mask": TARGET[15:] >= 0, "reverse": [True] * 6}
        )
        results[name] = _collect_metric_results(metric)
    report = evaluate(
        scores, TARGET, CONFIG, metrics="all", device="cpu", **common_options, **gene_options | chain_options
    )
    return results | {
        "scalars": report.scalars,
        "standard_errors": {f"{key}_stderr": value for key, value in report.standard_errors.items()},
        "per_sequence": report.per_sequence,
        "per_gene": report.per_gene,
        "worst": report.worst(k=3, by="gene"),
        "breakdown": report.breakdown(by="exon_count"),
        "transition_failures": report.transition_failures.tolist(),
        "false_transitions": {kind: counts.tolist() for kind, counts in report.false_transitions.items()},
    }


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("version", VERSIONS)
def test_stored_checkpoint_and_report_reproduce_stored_results(version, case):
    name, options = CASES[case]
    expected = json.loads(read_stored_file(version, "results.gz"))[case]
    metric = build_subject(name, **options)
    metric.load_state_dict(torch.load(io.BytesIO(read_stored_file(version, "states.gz")), weights_only=True)[case])
    assert_contains(metric.report().to_dict(), expected)
    assert_contains(Report.load(STORED_DIRECTORY / version / f"{case}.json.gz").to_dict(), expected)


@pytest.mark.parametrize("case", CASES_OF_ALL)
@pytest.mark.parametrize("version", VERSIONS)
def test_checkpoint_of_all_families_loads_and_accepts_updates(version, case):
    name, options = CASES_OF_ALL[case]
    state, results = torch.load(io.BytesIO(read_stored_file(version, "all.gz")), weights_only=True)[case]
    metric = build_subject(name, **options, **get_upgrade_options(version))
    expected = json.loads(results)
    metric.load_state_dict(state)
    actual = collect_outputs(metric)
    for step in ("stored", "continued", "after reset"):
        # A family that is newer than the state adds a note.
        assert set(expected[step]["reports"][0].pop("notes")) <= set(actual[step]["reports"][0]["notes"])
    assert_contains(actual, expected)


@pytest.mark.parametrize("case", CASES_OF_ALL)
def test_site_scores_are_nan_after_version_1_checkpoint_unless_stitched(case):
    name, options = CASES_OF_ALL[case]
    metric = build_subject(name, **options)
    metric.load_state_dict(torch.load(io.BytesIO(read_stored_file("1", "all.gz")), weights_only=True)[case][0])
    value = metric.compute()["donor_site_f1"]
    has_note = any("no counts of SITES" in note for note in metric.report().notes)
    if name == "Stitched":
        assert value == make_updated_subject("Sites", 15, 21).compute()["donor_site_f1"] and not has_note
    else:
        assert value.isnan() and has_note


@pytest.mark.parametrize("version", PICKLE_VERSIONS)
def test_label_configs_among_hyperparameters_load_with_weights_only(version):
    checkpoint = torch.load(io.BytesIO(read_stored_file(version, "hyperparameters.gz")), weights_only=True)
    assert checkpoint["hyper_parameters"] == HYPERPARAMETERS


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="torch opens enums from 2.5 on")
@pytest.mark.parametrize("version", ["1/b3eaaee"])
def test_family_names_among_hyperparameters_load_with_weights_only(version):
    assert torch.load(io.BytesIO(read_stored_file(version, "family_names.gz")), weights_only=True) == list(EvalMetrics)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(
    ("version", "name"),
    [(version, name) for version in PICKLE_VERSIONS if __name__ != "__main__" for name in read_pickles(version)],
)
def test_stored_pickle_reproduces_results_and_can_be_repickled(version, name):
    pickled, expected = read_pickles(version)[name]
    value = pickle.loads(pickled)
    repickled = pickle_round_trip(value)
    assert_contains(collect_outputs(value), json.loads(expected))
    assert_contains(collect_outputs(repickled), json.loads(expected))


#: Unpickles each kind in a separate fork, so that no pickle depends on the imports of another.
UNPICKLE_SCRIPT = """
import os, pickle, sys
kinds = pickle.load(sys.stdin.buffer)
import torch, torchmetrics  # only to save each fork the time
for kind, pickled in kinds.items():
    if os.fork() == 0:
        with open(os.path.join(sys.argv[1], kind), "wb") as file:
            pickle.dump(pickle.loads(pickled), file)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(f"{kind} did not open")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("version", PICKLE_VERSIONS)
def test_stored_pickles_load_without_prior_package_import(version, tmp_path):
    last_by_kind = {name.split()[0]: stored for name, stored in read_pickles(version).items()}
    pickled = pickle.dumps({kind: stored[0] for kind, stored in last_by_kind.items()})
    repository_root = Path(gtbench_torch.__file__).parents[1]
    subprocess.run([sys.executable, "-c", UNPICKLE_SCRIPT, tmp_path], input=pickled, cwd=repository_root, check=True)
    for kind, (_, expected) in last_by_kind.items():
        assert_contains(collect_outputs(pickle.loads((tmp_path / kind).read_bytes())), json.loads(expected), kind)


@pytest.mark.parametrize("version", VERSIONS)
def test_public_signatures_are_backward_compatible(version):
    current = describe_interface()
    for name, stored in json.loads(read_stored_file(version, "interface.gz")).items():
        assert name in current, f"{name} is gone"
        if stored and current[name] is not None:
            positional = [parameter["name"] for parameter in stored if parameter["positional"]]
            assert [parameter["name"] for parameter in current[name] if parameter["positional"]][
                : len(positional)
            ] == positional, name
            assert {parameter["name"] for parameter in stored} <= {parameter["name"] for parameter in current[name]}, (
                name
            )
            stored_required, current_required = (
                {parameter["name"] for parameter in parameters if parameter["needed"]}
                for parameters in (stored, current[name])
            )
            assert current_required <= stored_required, name


@pytest.mark.parametrize("version", VERSIONS)
def test_a_program_written_against_the_release_runs_unchanged(version):
    assert_contains(
        run_legacy_program(**get_upgrade_options(version)), json.loads(read_stored_file(version, "program.gz"))
    )


def _make_annotation():
    rows = [(11, 19, "+", "a"), (31, 42, "+", "a"), (11, 19, "+", "b"), (51, 59, "-", "c"), (71, 79, "-", "c")]
    lines = [
        f'chr1\t.\t{kind}\t{start}\t{end}\t.\t{strand}\t0\tgene_id "{strand}"; transcript_id "{name}";\n'
        for start, end, strand, name in rows
        for kind in ("exon", "CDS")
    ]
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "genes.gtf").write_text("".join(lines))
        return read_annotation(path)


def _make_objects_to_pickle():
    """Return the objects to pickle, by a name whose first word is the object's kind."""
    from gtbench_torch.lightning import GeneStructureCallback

    presets = ("bend", "helixer", "tiberius", "annevo", "genecad")
    objects = {f"LabelConfig {name}": LabelConfig.preset(name) for name in presets}
    objects |= {"LabelConfig two strands": TWO_STRANDS} | {f"EvalMetrics {member}": member for member in EvalMetrics}
    for name in NAMES:
        kind = "Stitched" if name == "Stitched" else "metric"
        objects[f"{kind} {name} unfed"] = build_subject(name)
        objects[f"{kind} {name} fed"] = make_updated_subject(name, 15, 21, prefix="x_")
        objects[f"{kind} {name} details"] = make_updated_subject(name, 15, 21, details=True)
    options = {"unit": "gene", "truncated": "score", "terminal_tolerance": 3, "intron_chain": False, "zero_division": 1}
    for case, case_options in {
        "default families": {"metrics": None, "backend": "torch", "infer_introns": True, "ignore_index": -100},
        "key": {"metrics": [EvalMetrics.REGION_DISCOVERY, "indel"], "key": "perfect_boundary_hit_f1"},
        "two strands": {"config": TWO_STRANDS, "details": True},
        "options": options | {"details": True},
    }.items():
        objects[f"metric {case}"] = make_updated_subject("GeneStructureMetrics", 15, 21, **case_options)
    collection = MetricCollection(
        [build_subject("RegionDiscovery"), build_subject("GeneMatch", details=True)], prefix="val/"
    )
    collection.update(**make_subject_batch("rows", 15, 21))
    used_callback = GeneStructureCallback(build_subject("GeneStructureMetrics", details=True, prefix="x_"))
    _run_validation(used_callback, 15, 21)
    del used_callback.log, used_callback.log_dict  # Lightning's, which lead to the model
    report = evaluate(PREDS[15:], TARGET[15:], CONFIG, metrics="all", ids=list("abcdef"))
    perfect = evaluate(TARGET[15:], TARGET[15:], CONFIG, metrics="all", ids=list("abcdef"))
    return objects | {
        "MetricCollection": collection,
        "callback unused": GeneStructureCallback(build_subject("RegionDiscovery", key="perfect_boundary_hit_f1")),
        "callback used": used_callback,
        "Report totals": make_updated_subject("GeneStructureMetrics").report(),
        "Report stitched": make_updated_subject("Stitched", 15, 21, details=True).report(),
        "Report details": report,
        "Comparison": compare(report, perfect, "perfect_boundary_hit_f1"),
        "Annotation": _make_annotation(),
        "LabelTracks": _make_annotation().tracks(CONFIG),
    }


def _make_persistent_metrics(cases):
    for case, (name, options) in cases.items():
        metric = make_updated_subject(name, 15, 21, **options)
        metric.persistent(True)
        yield case, metric


def _serialize_checkpoint(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return file.getvalue()


def _write_fixtures(directory):
    directory.mkdir(exist_ok=True)
    metrics = dict(_make_persistent_metrics(CASES))
    for case, metric in metrics.items():
        if not (path := directory / f"{case}.json.gz").exists():
            metric.report().save(path)
    # An object is stored before `outcome` changes it.
    checkpoints_of_all_families = {
        case: (metric.clone().state_dict(), json.dumps(collect_outputs(metric)))
        for case, metric in _make_persistent_metrics(CASES_OF_ALL)
    }
    objects = {
        name: (pickle.dumps(value), json.dumps(collect_outputs(value)))
        for name, value in _make_objects_to_pickle().items()
    }
    package_interface = {
        name: parameters
        for name, parameters in describe_interface().items()
        if _is_defined_by_package(name, parameters)
    }
    for file, content in {
        "states.gz": _serialize_checkpoint({case: metric.state_dict() for case, metric in metrics.items()}),
        "results.gz": json.dumps({case: metric.report().to_dict() for case, metric in metrics.items()}).encode(),
        "all.gz": _serialize_checkpoint(checkpoints_of_all_families),
        "hyperparameters.gz": _serialize_checkpoint(
            {"hyper_parameters": HYPERPARAMETERS, "state_dict": {"weight": torch.ones(2)}}
        ),
        "pickles.gz": pickle.dumps(objects),
        "interface.gz": json.dumps(package_interface).encode(),
        "program.gz": json.dumps(run_legacy_program()).encode(),
    }.items():
        if not (directory / file).exists():
            (directory / file).write_bytes(gzip.compress(content, mtime=0))


def _is_defined_by_package(name, parameters):
    """Return whether the package defines `name`. Inherited members vary with the versions of other packages."""
    from lightning import Callback

    inherited = {*dir(Metric), *dir(Callback), *dir(str), *dir(torch.utils.data.DistributedSampler)}
    return parameters is not None or name.rpartition(".")[2] not in inherited


if __name__ == "__main__":
    _write_fixtures(STORED_DIRECTORY / sys.argv[1])
