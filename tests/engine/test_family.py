"""A `Family` from outside the package does all that a built-in one does, and can harm none of them."""

import ast
import dataclasses
import datetime
import itertools
import math
import pickle
from pathlib import Path

import own_families
import pytest
import torch
import torch.distributed as dist
from helpers import run_ranks
from own_families import Misplaced, ShortExons
from subjects import CONFIG, PREDS, TARGET, to_floats

from gtbench_torch import Family, GeneStructureMetrics, LabelConfig, Ratio, RegionDiscovery, Report, Stitched, evaluate
from gtbench_torch._engine.families import BUILT_IN_FAMILIES
from gtbench_torch._engine.family import USER_FAMILIES

MASK = torch.ones_like(TARGET, dtype=torch.bool)
MASK[::2, 20:23] = MASK[1, 50:] = False
KEYS = ["short_exon_precision", "short_exon_recall", "short_exon_f1", "long_exon_rate"]
with_and_without_details = pytest.mark.parametrize("details", [False, True])


def find_intervals(flags):
    edges = [index for index, (a, b) in enumerate(itertools.pairwise([False, *flags, False])) if a != b]
    return list(zip(edges[::2], edges[1::2], strict=True))


def count_with_loops(longest=6, details=False):
    counts = {"true": 0, "predicted": 0, "found": 0, "lengths": [0] * 8, "positions": 0}
    starts = []
    for preds, target, mask in zip(PREDS, TARGET, MASK, strict=True):
        for first, stop in find_intervals(mask.tolist()):
            true, predicted = (find_intervals((track[first:stop] == 1).tolist()) for track in (target, preds))
            for start, end in true:
                counts["lengths"][min(end - start, 7)] += 1
            true, predicted = ([(a, b) for a, b in intervals if b - a <= longest] for intervals in (true, predicted))
            counts["true"] += len(true)
            counts["predicted"] += len(predicted)
            counts["found"] += len(set(true) & set(predicted))
            counts["positions"] += stop - first
            starts += [start for start, _ in true]
    assert 0 < counts["found"] < counts["true"] != counts["predicted"]
    return counts | ({"starts": starts} if details else {})


def get_family_counts(report):
    return report.to_dict()["SHORT_EXONS"]


def make_metric(metrics, stitched=False, **options):
    metric = GeneStructureMetrics(CONFIG, metrics, **options)
    return Stitched(metric) if stitched else metric


def update_metric(metric, rows=slice(None)):
    ids = list(range(21))[rows]
    windows = {"starts": [0] * len(ids)} if isinstance(metric, Stitched) else {}
    preds, target, mask = (track[rows].to(metric.device) for track in (PREDS, TARGET, MASK))
    metric.update(preds, target, mask=mask, ids=ids, **windows)
    return metric


def get_stored_state(metric):
    metric.persistent(True)
    return metric.state_dict()


def test_the_families_here_import_nothing_private():
    source = Path(own_families.__file__).read_text()
    imported = {node.module for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)}
    assert imported == {"dataclasses", "gtbench_torch", "gtbench_torch.metrics"}
    assert "._" not in source


def test_each_back_end_counts_what_plain_loops_count(engine):
    for details in (False,) if engine.simulated else (False, True):
        metric = make_metric([ShortExons], backend=engine.backend, details=details).to(engine.device)
        expected = count_with_loops(details=details)
        assert get_family_counts(update_metric(update_metric(metric, slice(5)), slice(5, None)).report()) == expected
        assert float(metric.compute()["short_exon_recall"]) == expected["found"] / expected["true"]
        assert (metric.tiers, metric.tp.tolist()) == (("short_exon",), [expected["found"]])


def test_details_give_each_sequences_scalars_and_standard_errors():
    report = update_metric(make_metric([ShortExons], details=True)).report()
    alone = evaluate(PREDS[-2], TARGET[-2], CONFIG, metrics=[ShortExons]).scalars
    row = report.per_sequence["id"].index(19)
    assert {key: report.per_sequence[key][row] for key in KEYS} == alone
    assert all(0 < report.standard_errors[key] < 0.2 for key in KEYS)
    assert "short_exon_f1" in repr(report)


@with_and_without_details
def test_stitched_and_evaluate(details):
    metric = make_metric([ShortExons], stitched=True, details=details)
    for start in (25, 0):
        preds, target, mask = (track[:, start : start + 35] for track in (PREDS, TARGET, MASK))
        metric.update(preds, target, mask=mask, ids=range(21), starts=[start] * 21)
    assert get_family_counts(metric.report()) == count_with_loops(details=details)
    report = evaluate(PREDS, TARGET, CONFIG, mask=MASK, metrics=[ShortExons], details=details)
    assert get_family_counts(report) == count_with_loops(details=details)


def test_user_family_does_not_change_built_in_results():
    both, built_in = (update_metric(make_metric(metrics)).report() for metrics in (["all", ShortExons], "all"))
    assert get_family_counts(both) == count_with_loops()
    assert both.scalars == built_in.scalars | update_metric(make_metric([ShortExons])).report().scalars
    assert "SHORT_EXONS" not in built_in.to_dict()


@with_and_without_details
def test_user_family_is_stored_with_its_options(details, tmp_path):
    metric = update_metric(make_metric([ShortExons(longest=3)], details=details))
    loaded = make_metric([ShortExons(longest=3)], details=details)
    loaded.load_state_dict(get_stored_state(metric))
    metric.report().save(tmp_path / "report.json")
    reports = [loaded.report(), metric.clone().report(), Report.load(tmp_path / "report.json")]
    reports += [pickle.loads(pickle.dumps(metric)).report(), pickle.loads(pickle.dumps(metric.report()))]
    assert [get_family_counts(report) for report in reports] == [count_with_loops(3, details)] * 5
    with pytest.raises(ValueError, match="other labels, families or options"):
        make_metric([ShortExons], details=details).load_state_dict(get_stored_state(metric))


def test_loading_report_requires_family_module(tmp_path, monkeypatch):
    update_metric(make_metric([ShortExons])).report().save(tmp_path / "report.json")
    monkeypatch.delitem(USER_FAMILIES, "SHORT_EXONS")
    with pytest.raises(ValueError, match=r"SHORT_EXONS.*import its module"):
        Report.load(tmp_path / "report.json")


def test_a_subclass_of_a_built_in_family_does_not_replace_it():
    before = to_floats(update_metric(make_metric("all")).compute())
    built_in = BUILT_IN_FAMILIES["REGION_DISCOVERY"]

    class Nameless(built_in):
        def scalars(self, counts):
            return {"exons_per_exon": Ratio(counts["pred"], counts["gt"])}

    class Named(Nameless):
        name = "NAMED"

    with pytest.raises(ValueError, match="Nameless needs a name of its own"):
        make_metric([Nameless])
    with pytest.raises(ValueError, match="'REGION_DISCOVERY' is taken"):
        type("Namesake", (built_in,), {"name": "REGION_DISCOVERY"})
    assert to_floats(update_metric(make_metric("all")).compute()) == before
    assert (
        to_floats(update_metric(pickle.loads(pickle.dumps(RegionDiscovery(CONFIG)))).compute()).items()
        <= before.items()
    )
    both = to_floats(update_metric(make_metric(["all", Named])).compute())
    assert both.pop("exons_per_exon") > 0 and both == before


#: How many of two exons, of lengths 1 and 2, hit the matrix. Unchecked, the others would reach another cell or counter.
MISPLACED = [({"shift": -2}, 1), ({}, 2), ({"shift": 1}, 1), ({"column": 2}, 0), ({"column": -1}, 0)]


def test_an_index_out_of_range_adds_nothing_and_is_an_error(engine):
    cases = list(itertools.product(MISPLACED, (False, True)))
    for (options, in_range_count), details in cases[:1] if engine.simulated else cases:
        check_misplaced(engine, options, in_range_count, details)


def check_misplaced(engine, options, in_range_count, details):
    metric = make_metric([Misplaced(**options)], backend=engine.backend, details=details).to(engine.device)
    labels = torch.tensor([1, 0, 1, 1], device=engine.device)
    metric.update(labels, labels)
    counts = metric._layout.counts(metric._state.cpu().numpy())["MISPLACED"]
    assert (counts["before"], counts["matrix"].sum(), counts["after"]) == (0, in_range_count, 0)
    if in_range_count == 2:
        assert metric.report().to_dict()["MISPLACED"] == {"before": 0, "matrix": [[0, 0], [1, 0], [1, 0]], "after": 0}
        return
    for call in (metric.compute, metric.report):
        with pytest.raises(
            ValueError, match=f"MISPLACED .* 'matrix' an index out of range in {2 - in_range_count} row"
        ):
            call()


def define_family(name="MINE", key="mine", **members):
    def count(self, tables, counters):
        counters.add("exons", tables.gt.sections.opens)

    def scalars(self, counts):
        return {key: Ratio(counts["exons"], counts["exons"])}

    return type("Mine", (Family,), {"name": name, "count": count, "scalars": scalars, **members})


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (lambda: [define_family("GENE_MATCH")], "'GENE_MATCH' is taken"),
        (lambda: [define_family("scalars")], "'scalars' is taken"),
        (lambda: [define_family("a.b")], "letters, digits and underscores"),
        (lambda: [ShortExons, ShortExons(longest=3)], "two families of one name"),
        (lambda: ["all", define_family(key="gene_f1")], "GENE_MATCH and MINE both have the key 'gene_f1'"),
        (lambda: [define_family(key="start")], "per_sequence and MINE both have the key 'start'"),
        (lambda: [define_family(count=lambda *_: None)], "MINE counts nothing"),
        (lambda: [define_family(count=lambda _, tables, counters: counters.add("n", 1))], "'n' must be columns"),
        (lambda: [define_family(count=lambda _, tables, counters: tables.gt.has("UTR"))], "no role 'UTR'; choose from"),
        (lambda: [define_family(scalars=lambda *_: {"mine": 1.0})], "'mine' of MINE must be a Ratio"),
        (lambda: [define_family(applies_to=classmethod(lambda *_: False))], "MINE does not apply"),
        (lambda: [ShortExons(longest=[3])], "longest of ShortExons must be a number"),
        (lambda: [define_family(__init__=lambda self: setattr(self, "limit", 3))], "'limit'; make it a field"),
    ],
)
def test_invalid_family_errors_name_the_cause(metrics, message):
    with pytest.raises(ValueError, match=message):
        make_metric(metrics())


def test_a_class_that_is_defined_again_counts_anew():
    first, second = (update_metric(make_metric([define_family(key=key)])) for key in ("first", "second"))
    assert [list(metric.clone().compute()) for metric in (first, second)] == [["first"], ["second"]]


def make_extended_metric(rows=slice(None), **options):
    """Return a metric of ``["all", ShortExons]`` that has loaded the state of ``"all"``."""
    metric = make_metric(["all", ShortExons], **options)
    metric.load_state_dict(get_stored_state(update_metric(make_metric("all", **options), rows)))
    return metric


def assert_lacks_the_family(report, expected):
    scalars = report.scalars
    assert all(math.isnan(scalars.pop(key)) for key in KEYS)
    assert scalars == expected.scalars
    assert "no counts of SHORT_EXONS" in report.notes[0] and report.notes[1:] == expected.notes
    assert "SHORT_EXONS" not in report.to_dict() and "SHORT_EXONS" in repr(report)


@with_and_without_details
def test_a_family_that_the_stored_state_lacks_is_nan_until_reset(details, tmp_path):
    def fresh(rows):
        return update_metric(make_metric(["all", ShortExons], details=details), rows)

    expected = update_metric(make_metric("all", details=details)).report()
    updated = update_metric(make_extended_metric(slice(9), details=details), slice(9, None))
    merged = make_extended_metric(slice(7), details=details)
    receiving = fresh(slice(9))
    for part in (make_extended_metric(slice(7, 14), details=details), fresh(slice(14, None))):
        merged.merge_state(part)
    receiving.merge_state(make_extended_metric(slice(9, None), details=details))
    reloaded = fresh(slice(1))
    reloaded.load_state_dict(get_stored_state(updated))
    updated.report().save(tmp_path / "report.json")
    reports = [
        metric.report() for metric in (updated, merged, receiving, reloaded, pickle.loads(pickle.dumps(updated)))
    ]
    for report in (*reports, Report.load(tmp_path / "report.json")):
        assert_lacks_the_family(report, expected)
        if details:
            assert all(math.isnan(value) for key in KEYS for value in report.per_sequence[key])
            assert report.per_gene["start"] == expected.per_gene["start"]
    if details:
        errors = reports[0].standard_errors
        assert all(math.isnan(errors.pop(key)) for key in KEYS)
        assert errors == pytest.approx(expected.standard_errors, nan_ok=True)
    assert not math.isnan(updated(PREDS, TARGET)["short_exon_f1"])  # of this batch alone
    assert math.isnan(updated.compute()["short_exon_f1"])
    updated.reset()
    assert get_family_counts(update_metric(updated).report()) == count_with_loops(details=details)
    assert updated.report().notes == expected.notes


@with_and_without_details
def test_stitched_counts_a_new_family_from_its_stored_windows(details):
    assert get_family_counts(make_extended_metric(stitched=True, details=details).report()) == count_with_loops(
        details=details
    )


DAMAGE = {
    "missing": lambda records: records[1:],
    "shortened": lambda records: [records[0][:-1], records[1]],
    "halved": lambda records: [records[0], records[1][:5]],
    "emptied": lambda records: [records[0][:0], records[1]],
    "all missing": lambda records: [],
    "no list": None,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("stitched", [False, True])
@pytest.mark.parametrize("stored_metrics", ["all", ["all", ShortExons]], ids=["earlier", "same"])
def test_a_damaged_record_is_an_error_on_load(damage, stitched, stored_metrics):
    state = get_stored_state(
        update_metric(update_metric(make_metric(stored_metrics, stitched, details=True), slice(2)), slice(2, 4))
    )
    records = state.pop(name := next(key for key in state if key.startswith("records")))
    if DAMAGE[damage]:
        state[name] = DAMAGE[damage](records)
    metric = update_metric(make_metric(["all", ShortExons], stitched, details=True))
    with pytest.raises(ValueError, match="the state is damaged"):
        metric.load_state_dict(state)
    assert get_family_counts(metric.report()) == count_with_loops(details=True)


def run_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", datetime.timedelta(seconds=120), 2, rank)
    rows = [slice(9), slice(9, None)][rank]
    options = {"details": True, "backend": "torch"}
    metrics = {
        "user": update_metric(make_metric([ShortExons], **options), rows),
        "stitched": update_metric(make_metric([ShortExons], stitched=True, **options), rows),
        "one lacks": make_extended_metric(rows, **options)
        if rank
        else update_metric(make_metric(["all", ShortExons], **options), rows),
        "both lack": make_extended_metric(rows, **options),
    }
    reports = {name: metric.report() for name, metric in metrics.items()}
    with pytest.raises(ValueError, match="configure this metric unlike rank 0"):
        make_metric([dataclasses.replace(ShortExons(), longest=3 + rank)]).compute()
    (directory / f"{rank}.pickle").write_bytes(pickle.dumps(reports))
    dist.barrier()
    dist.destroy_process_group()


def test_user_family_syncs_across_two_ranks(tmp_path):
    run_ranks(run_rank, 2, tmp_path)
    for rank in range(2):
        reports = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert (
            get_family_counts(reports["user"])
            == get_family_counts(reports["stitched"])
            == count_with_loops(details=True)
        )
        for name in ("one lacks", "both lack"):
            assert_lacks_the_family(reports[name], update_metric(make_metric("all")).report())


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_column_arithmetic_matches_python_or_raises(backend):
    class InFrame(Family):
        name = "IN_FRAME"

        def count(self, tables, counters):
            offset = tables.overlaps.start_offset
            counters.add("rest", tables.overlaps.length > 0, (offset % 3, 3))
            counters.add("doubled", 1 + 2 * -offset)
            with pytest.raises(ValueError, match="not 0.8"):
                offset * 0.8
            with pytest.raises(ValueError, match="0 to 63 bits"):
                offset << 64

    config = LabelConfig(background_label=0, exon_label=1)
    preds = [[0] * start + [1] * (9 - start) for start in (1, 2, 4, 7)]  # against 4: offsets -3, -2, 0 and 3
    report = evaluate(preds, [[0] * 4 + [1] * 5] * 4, config, metrics=[InFrame], backend=backend)
    assert report.to_dict()["IN_FRAME"] == {"rest": [3, 1, 0], "doubled": 8}
