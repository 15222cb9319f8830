"""The callback with several species, skipped batches, streams and parallel models."""

import copy
import json
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from helpers import load_case
from predicting import decode_full_sequences
from subjects import CONFIG, PREDS, TARGET, to_floats
from test_lightning import Echo, make_trainer, pad_samples
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from gtbench_torch import GeneMatch, GeneStructureMetrics, LabelConfig, RegionDiscovery, Stitched, evaluate
from gtbench_torch.lightning import GeneStructureCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")
KEY = "perfect_boundary_hit_f1"
ROWS = [{"preds": preds, "target": target} for preds, target in zip(PREDS, TARGET, strict=True)]


class SkippingModule(Echo):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return None if "skip" in batch else batch


def make_loader(rows, **options):
    return DataLoader(rows, batch_size=4, **options)


def validate(metric, loaders):
    callback = GeneStructureCallback(metric)
    run = make_trainer(callbacks=[callback])
    run.validate(SkippingModule(), loaders, verbose=False)
    return callback, to_floats(run.callback_metrics)


def compute_expected_report(rows, **options):
    metric = RegionDiscovery(CONFIG, **options)
    rows = list(rows)
    metric.update(PREDS[rows], TARGET[rows], ids=rows)
    return metric.report()


def make_species_metrics(**options):
    return {name: RegionDiscovery(CONFIG, **options) for name in ("ath", "osa")}


def test_named_loaders_have_separate_metrics_and_a_mean():
    loaders = {"osa": make_loader(ROWS[7:]), "ath": [make_loader(ROWS[:3]), make_loader(ROWS[3:7])]}
    callback, logged = validate(make_species_metrics(key=KEY), loaders)
    ath = compute_expected_report(range(7)).scalars[KEY]
    osa = compute_expected_report(range(7, 21)).scalars[KEY]
    assert ath != osa
    expected = {f"val/ath/{KEY}": ath, f"val/osa/{KEY}": osa, f"val/macro/{KEY}": (ath + osa) / 2}
    assert logged == pytest.approx(expected)
    assert {name: report.n_sequences for name, report in callback.reports.items()} == {"val/ath": 7, "val/osa": 14}


def test_groups_split_batch_rows_with_all_arguments():
    rows = [
        {**row, "groups": "ath" if index % 3 else "osa", "mask": torch.arange(60) < 30 + index, "reverse": index > 9}
        for index, row in enumerate(ROWS)
    ]
    callback, _ = validate(make_species_metrics(details=True), make_loader(rows))
    for name, metric in make_species_metrics(details=True).items():
        for index, row in enumerate(rows):
            if row["groups"] == name:
                metric.update(row["preds"], row["target"], row["mask"], [index], row["reverse"])
        assert callback.reports[f"val/{name}"].to_dict() == metric.report().to_dict()


def test_each_species_is_scored_against_its_reference(tmp_path):
    """Both have a chr1, and the predictions are the reference of the first alone."""
    metrics = {}
    for row, name in enumerate(("ath", "osa")):
        truth = Stitched(GeneMatch(CONFIG))
        truth.update(TARGET[row], TARGET[row], ids="chr1", starts=[0])
        metrics[name] = Stitched(GeneMatch(CONFIG, key="locus_f1"), reference=truth.predictions())
    batch = {"preds": TARGET[[0, 0]], "ids": "chr1", "starts": torch.tensor([0, 0]), "groups": ["osa", "ath"]}
    callback, logged = validate(metrics, DataLoader([batch], batch_size=None))
    assert logged == {"val/ath/locus_f1": 1, "val/osa/locus_f1": 0, "val/macro/locus_f1": 0.5}
    with pytest.raises(ValueError, match=r"one of the groups \['ath', 'osa'\], not None"):
        callback.predictions()


def test_the_mean_is_of_the_groups_with_rows_and_the_keys_they_share():
    metrics = make_species_metrics(key=KEY) | {"zma": RegionDiscovery(CONFIG)}
    with pytest.warns(UserWarning, match="'osa' got no rows, so val/macro leaves it out"):
        _, logged = validate(metrics, {"ath": make_loader(ROWS), "zma": make_loader(ROWS)})
    assert [key for key in logged if "zma" not in key] == [f"val/ath/{KEY}", f"val/macro/{KEY}"]
    assert logged[f"val/macro/{KEY}"] == pytest.approx(compute_expected_report(range(21)).scalars[KEY])


@pytest.mark.parametrize(
    ("name", "extra", "message"),
    [
        ("zma", {}, r"a loader is named 'zma', and the callback has metrics for \['ath', 'osa'\]"),
        (None, {}, "a loader has no name"),
        (None, {"groups": ["ath", "zma"]}, "returned the group 'zma', but"),
        (None, {"groups": torch.tensor([0, 1])}, "returned the group 0, but"),
        (None, {"groups": ["ath"]}, "groups has 1 entries for 2 rows"),
        (None, {"groups": []}, "groups has 0 entries for 2 rows"),
        (None, {"groups": ["ath", "osa"], "ids": [1, 2, 3]}, "ids has 3 entries for 2 rows"),
        ("ath", {"group": ["ath", "osa"]}, "call it 'groups'"),
    ],
)
def test_rows_without_a_metric_are_an_error(name, extra, message):
    rows = DataLoader([{"preds": PREDS[:2], "target": TARGET[:2], **extra}], batch_size=None)
    with pytest.raises(ValueError, match=message):
        validate(make_species_metrics(), {name: rows} if name else rows)


@pytest.mark.parametrize("names", [[], ["macro"], [""], [0]])
def test_a_metric_needs_a_name_that_can_be_logged(names):
    with pytest.raises(ValueError, match=r"cannot be named|is empty"):
        GeneStructureCallback(dict.fromkeys(names, RegionDiscovery(CONFIG)))


def test_groups_for_a_single_metric_get_a_warning():
    with pytest.warns(UserWarning, match="returned 'groups', but all rows are scored together"):
        validate(RegionDiscovery(CONFIG), make_loader([{**ROWS[0], "groups": "ath"}]))


def test_none_output_skips_the_batch_and_warns():
    skip = {"skip": 1}
    loaders = [make_loader([*[skip] * 4, *ROWS[:7]]), make_loader([skip])]
    with pytest.warns(UserWarning, match="returned None") as caught:
        _, logged = validate(RegionDiscovery(CONFIG, key=KEY), loaders)
    assert logged == pytest.approx({f"val/{KEY}/dataloader_idx_0": compute_expected_report(range(7)).scalars[KEY]})
    warning_text = " ".join(str(warning.message) for warning in caught)
    assert "1 of the batches of loader 0" in warning_text and "every batch of loader 1" in warning_text


def fit(model, loaders, *metrics):
    """Return the trainer after three epochs, and the callbacks' warning messages."""
    run = make_trainer(callbacks=list(map(GeneStructureCallback, metrics)), max_epochs=3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="lightning|torch")
        run.fit(model, make_loader(ROWS[:1]), loaders)
    return run, [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]


def test_each_warning_comes_once_for_all_epochs_loaders_and_callbacks():
    rows = [{**row, "starts": 0, "groups": "ath"} for row in ROWS]
    loaders = [
        make_loader([*[{"skip": 1}] * 4, *rows, *rows[:3], *[{"skip": 1}] * 4]),
        make_loader(rows),
        make_loader(Empty()),
    ]
    run, messages = fit(
        SkippingModule(), loaders, RegionDiscovery(CONFIG, key=KEY), RegionDiscovery(CONFIG, key=KEY, prefix="x_")
    )
    assert [message.partition(";")[0] for message in messages] == [
        "the step returned 'starts', but each window is scored alone",
        "the step returned 'groups', but all rows are scored together",
        "val: the step returned None for 2 of the batches of loader 0",
        "val/dataloader_idx_2: the loader gave no batch, so nothing is logged",
    ]
    assert {key.rpartition("_")[2] for key in run.callback_metrics} == {"0", "1"}
    _, messages = fit(SkippingModule(), {"ath": make_loader(ROWS)}, make_species_metrics())
    assert messages == ["val: 'osa' got no rows, so val/macro leaves it out"]


def test_metric_warnings_are_emitted_once_per_fit():
    run, (warning_text,) = fit(SkippingModule(), [make_loader(ROWS), make_loader(ROWS)], GeneStructureMetrics(CONFIG))
    assert "21 of the 21 sequences with a gene hold several genes" in warning_text  # and not the 8 of the sanity check
    assert run.callbacks[0].report.n_sequences == 21


def test_sanity_check_raises_compute_errors():
    windows = [{**row, "ids": "chr1", "starts": 0} for row in ROWS[:2]]
    run = make_trainer(callbacks=[GeneStructureCallback(Stitched(RegionDiscovery(CONFIG)))])
    with pytest.raises(ValueError, match="chr1"):
        run.fit(SkippingModule(), make_loader(ROWS), make_loader(windows))
    assert run.global_step == 0


class Empty(IterableDataset):
    def __iter__(self):
        return iter(())


class SkipsFirstLoader(SkippingModule):
    """Leaves its first loader out after the first epoch."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return None if self.current_epoch and not dataloader_idx else batch


@pytest.mark.parametrize("metric", [RegionDiscovery(CONFIG), make_species_metrics()])
def test_an_epoch_without_rows_leaves_no_earlier_score_to_monitors(metric):
    run, _ = fit(SkipsFirstLoader(), {"ath": make_loader(ROWS)}, metric)
    assert (run.callback_metrics, run.callbacks[0].reports) == ({}, {})


def test_changed_macro_groups_raise():
    with pytest.raises(ValueError, match=r"rows of \['osa'\], and an earlier one of \['ath', 'osa'\]"):
        fit(SkipsFirstLoader(), {"ath": make_loader(ROWS), "osa": make_loader(ROWS)}, make_species_metrics())


def test_fast_dev_run_scores_and_draws_nothing(tmp_path):
    callback = GeneStructureCallback(RegionDiscovery(CONFIG), figures_every_n_epochs=1)
    run = make_trainer(callbacks=[callback], logger=True, default_root_dir=tmp_path, fast_dev_run=True)
    run.fit(SkippingModule(), make_loader(ROWS), make_loader(ROWS))
    assert (callback.report.n_sequences, list(tmp_path.iterdir())) == (4, [])


def test_a_copy_of_the_callback_keeps_its_reports():
    callback, _ = validate(make_species_metrics(), {"ath": make_loader(ROWS), "osa": make_loader(ROWS[:3])})
    for clone in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        assert clone.reports["val/osa"].scalars == compute_expected_report(range(3)).scalars


class Stream(IterableDataset):
    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):
        return iter(ROWS[get_worker_info().id : 7 : 2] if self.sharded else ROWS[:7])


def test_unsharded_stream_workers_raise():
    callback, _ = validate(RegionDiscovery(CONFIG), make_loader(Stream(sharded=True), num_workers=2))
    assert callback.report.scalars == compute_expected_report(range(7)).scalars
    with pytest.raises(ValueError, match="each of the 2 workers of loader 0 gave the same rows"):
        validate(RegionDiscovery(CONFIG), make_loader(Stream(sharded=False), num_workers=2))


@pytest.fixture(scope="module")
def results_by_case(tmp_path_factory):
    """For each case of lightning_ranks.py, what each rank saw."""
    path = tmp_path_factory.mktemp("ranks") / "seen.json"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", "lightning_ranks", path], env=environment, check=True, timeout=300)
    return json.loads(path.read_text())


def get_rank_results(results_by_case, case):
    if case.startswith("fsdp") and torch.__version__ < "2.6":
        pytest.skip("this torch has FSDP2 on GPUs only")
    return results_by_case[case]


@pytest.mark.parametrize("case", ["groups", "groups, EvalSampler", "named loaders", "fork"])
def test_groups_are_exact_where_a_rank_has_no_row_of_one(results_by_case, case):
    for rank_result in results_by_case[case]:
        assert rank_result == {
            "val/ath": [6, compute_expected_report(range(1, 7)).scalars],
            "val/osa": [1, compute_expected_report([0]).scalars],
        }


@pytest.mark.parametrize(
    "case",
    [
        "sharded stream",
        "None on one rank",
        "tensor",
        "tensor, stream",
        "tensor, own EvalSampler",
        "tensor and data",
        "fsdp",
    ],
)
def test_distributed_validation_counts_each_row_once(results_by_case, case):
    for rank_result in get_rank_results(results_by_case, case):
        assert rank_result == {"val": [7, compute_expected_report(range(7)).scalars]}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("whole stream", "ranks 0 and 1 got the same rows from loader 0"),
        ("no sampler", "ranks 0 and 1 got the same rows from loader 0"),
        ("tensor, EvalSampler", "parts of one model, but their samplers give them different rows"),
        ("tensor, sharded stream", "parts of one model, but got different rows"),
        ("unknown group on one rank", "on rank 1: validation_step returned the group 'zma'"),
        ("fsdp, EvalSampler", "unequal numbers of batches, [[2], [1]]"),
    ],
)
def test_invalid_sharding_or_group_raises_on_every_rank(results_by_case, case, message):
    for rank_result in get_rank_results(results_by_case, case):
        assert message in rank_result


def test_metric_without_callback_counts_padding_with_ids_once(results_by_case):
    expected_recall = pytest.approx(compute_expected_report(range(7)).scalars["perfect_boundary_hit_recall"])
    assert results_by_case["no callback, ids"] == [[expected_recall, 7, 0]] * 2


def test_metric_without_callback_warns_once_of_padding_without_ids(results_by_case):
    assert [result[1:] for result in results_by_case["no callback, no ids"]] == [[8, 1], [8, 0]]


def test_rank_zero_warns_about_outputs_of_other_ranks(results_by_case):
    (warning_text,), nothing = results_by_case["warnings"]
    assert ("returned 'starts'" in warning_text, nothing) == (True, [])


@pytest.mark.parametrize("case", ["doubts", "tensor, sanity check"])
def test_metric_warnings_are_emitted_once_on_one_rank(results_by_case, case):
    (warning_text,), nothing = results_by_case[case]
    assert ("hold several genes" in warning_text, nothing) == (True, [])


@pytest.mark.parametrize(
    ("case", "message"),
    [("bad label", "has no role"), ("bad label, idle rank", "has no role"), ("windows disagree", "chr1")],
)
def test_sanity_check_raises_on_every_rank(results_by_case, case, message):
    assert [(message in error_text, steps) for error_text, steps in results_by_case[case]] == [(True, 0)] * 2


def test_two_ranks_resume_with_the_whole_epoch(results_by_case):
    expected = pytest.approx(compute_expected_report(range(21)).scalars[KEY])
    assert results_by_case["resumed"] == [[[[1, expected], [2, expected]], [expected] * 3]] * 2


@pytest.mark.parametrize("case", ["logged", "fork, logged"])
def test_each_rank_logs_the_values_of_all(results_by_case, case):
    expected = {
        f"val/{key}/dataloader_idx_{index}": value
        for index, rows in enumerate((7, 3))
        for key, value in compute_expected_report(range(rows)).scalars.items()
    }
    for _, logged in results_by_case[case]:
        assert logged == pytest.approx(expected)


def test_the_main_process_gets_the_kept_scores_of_all_ranks(results_by_case):
    tuned, logged = results_by_case["fork, tuned"]
    assert tuned == [logged, 0] and logged > 0


def test_the_main_process_gets_the_genes_of_all_ranks(results_by_case, tmp_path):
    for name, rows in {"ath": range(1, 7), "osa": range(1)}.items():
        metric = Stitched(RegionDiscovery(CONFIG))
        for row in rows:
            metric.update(PREDS[row], TARGET[row], ids=f"chr{row}", starts=[0])
        metric.predictions().write(tmp_path / "genes.gff3")
        assert sorted(results_by_case["fork, genes"][name].splitlines()) == sorted(
            (tmp_path / "genes.gff3").read_text().splitlines()
        )


@pytest.mark.parametrize(
    "case",
    [
        *(stage + how for stage in ("validate", "predict") for how in ("", ", EvalSampler", ", idle rank")),
        "predict, no epoch on one rank",
        "validate, fork",
    ],
)
def test_each_rank_has_the_genes_of_whole_sequences_and_no_scores(results_by_case, case):
    for rank_result in results_by_case[case]:
        assert rank_result == [decode_full_sequences("chr1", "chr2", "chr3"), False]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("validate, full disk", "OSError: [Errno 28] on rank 1: the disk is full"),
        ("predict, full disk", "OSError: [Errno 28] on rank 1: the disk is full"),
        ("predict, misspelt", "ValueError: on rank 1: predict_step returned 'masks'"),
        ("predict, no windows", "ValueError: no validation or test epoch has ended"),
    ],
)
def test_epoch_without_genes_reports_its_error_on_every_rank(results_by_case, case, message):
    assert [rank_result[: len(message)] for rank_result in results_by_case[case]] == [message] * 2


def test_groups_of_real_rows_give_what_each_gives_alone(shared):
    """Reads the case real_tiberius."""
    case = load_case(shared, "real_tiberius")
    config = LabelConfig(**case.label_config)
    rows = list(zip(case.preds[:60], case.target[:60], strict=True))
    batches = [
        dict(zip(("preds", "target"), pad_samples(rows[first : first + 6]), strict=False), groups=["ath", "osa"] * 3)
        for first in range(0, 60, 6)
    ]
    metrics = {name: GeneStructureMetrics(config, ignore_index=-100) for name in ("ath", "osa")}
    callback, _ = validate(metrics, DataLoader(batches, batch_size=None))
    for first, name in enumerate(metrics):
        expected = evaluate(case.preds[first:60:2], case.target[first:60:2], config)
        assert callback.reports[f"val/{name}"].scalars == expected.scalars
