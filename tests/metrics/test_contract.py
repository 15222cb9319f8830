"""The contract of every metric class, with one test for each common defect of a TorchMetrics metric."""

import copy
import io
import math
import pickle

import pytest
import torch
from matplotlib import pyplot
from subjects import (
    CONFIG,
    NAMES,
    PREDS,
    TARGET,
    build_subject,
    find_discriminating_key,
    make_subject_batch,
    make_update_arguments,
    make_updated_subject,
    to_floats,
)
from torchmetrics import MetricCollection, MetricTracker

from gtbench_torch import GeneStructureMetrics, LabelConfig, RegionDiscovery, StructuralCoherence

SWAPPED_CONFIG = LabelConfig(background_label=0, cds_label=2, intron_label=1, evaluation_scope="cds")


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


def get_results(metric):
    return metric.report().to_dict()


def test_members_of_a_collection_equal_their_stand_alone_results(name):
    def make_members():
        options = [{}, {}, {"config": SWAPPED_CONFIG}, {"infer_introns": True}, {"details": True}]
        return {
            f"m{i}": build_subject(name, prefix=f"{i}/", **member_options) for i, member_options in enumerate(options)
        }

    collection = MetricCollection(make_members())
    standalone = make_members()
    background = torch.zeros(2, 60, dtype=torch.int64)
    for step in (
        make_update_arguments(name, background, background, [50, 51]),
        make_subject_batch(name, 0, 9),
        make_subject_batch(name, 9, 15),
    ):
        for metric in (collection, *standalone.values()):
            metric.update(**step)
    for metric in (collection, *standalone.values()):
        metric(**make_subject_batch(name, 15))
    assert to_floats(collection.compute()) == {
        k: v for m in standalone.values() for k, v in to_floats(m.compute()).items()
    }


def test_the_state_is_one_int64_vector_of_fixed_size(name):
    empty, full = (list(metric.metric_state.values()) for metric in (build_subject(name), make_updated_subject(name)))
    assert len(full) == (2 if name == "Stitched" else 1)
    assert (full[0].dtype, full[0].dim(), full[0].shape) == (torch.int64, 1, empty[0].shape)


def test_tp_fp_fn_reflect_the_state(name):
    metric = make_updated_subject(name)
    if not metric.tiers:
        assert not hasattr(metric, "tp")
        return
    for hits in (metric.tp, metric.fp, metric.fn):
        assert (hits.dtype, hits.shape, bool(hits.any())) == (torch.int64, (len(metric.tiers),), True)
    metric.reset()
    assert not metric.tp.any()


def test_no_result_is_stale_or_shared(name):
    metric = make_updated_subject(name, 0, 7)
    final_values = to_floats(make_updated_subject(name).compute())
    first = metric.compute()
    expected = to_floats(first)
    for value in first.values():
        value.fill_(-5)
    assert to_floats(metric.compute()) == expected != final_values
    early_report = metric.report()
    metric.merge_state(make_updated_subject(name, 7, 14))
    metric.update(**make_subject_batch(name, 14))
    assert to_floats(metric.compute()) == final_values
    assert early_report.scalars == expected


@pytest.mark.parametrize("details", [False, True])
def test_a_checkpoint_restores_everything(name, details):
    saved = make_updated_subject(name, 0, 7, details=details)
    restored = make_updated_subject(name, 18, details=details)
    assert not saved.state_dict()
    saved.persistent(True)
    file = io.BytesIO()
    torch.save(torch.nn.ModuleDict({"metric": saved}).state_dict(), file)
    checkpoint = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    restored.compute()
    for _ in range(2):  # later updates must not write into the checkpoint
        torch.nn.ModuleDict({"metric": restored}).load_state_dict(checkpoint)
        restored.update(**make_subject_batch(name, 7))
        assert get_results(restored) == get_results(make_updated_subject(name, details=details))


def test_reset_does_not_modify_exported_state(name):
    source = make_updated_subject(name, details=True)
    destination = build_subject(name, details=True)
    state = source.metric_state
    source.reset()
    destination.merge_state(state)
    assert get_results(destination) == get_results(make_updated_subject(name, details=True))


def test_wrappers_and_copies_that_keep_the_state_across_a_reset():
    from torchmetrics.wrappers import Running

    name = "RegionDiscovery"
    key = "perfect_boundary_hit_f1"
    running = Running(build_subject(name, key=key), window=2)
    for first in (0, 7, 14):
        running.update(**make_subject_batch(name, first, first + 7))
    assert running.compute() == make_updated_subject(name, 7, key=key).compute() > 0
    metric = make_updated_subject(name)
    metric_copy = copy.copy(metric)
    metric.reset()
    assert get_results(metric_copy) == get_results(make_updated_subject(name))


def get_state_address(metric):
    return getattr(metric, next(iter(metric.metric_state))).data_ptr()


@pytest.mark.parametrize("inference", [False, True])
def test_the_state_keeps_its_address(name, inference):
    with torch.inference_mode(inference):
        metric = make_updated_subject(name, 0, 7).clone()
    metric.persistent(True)
    state_tensor = metric._state  # referenced, so that no new tensor can reuse its address
    saved = metric.state_dict()
    report = metric.report()
    early_results = get_results(make_updated_subject(name, 0, 7))
    two_ranks = {"dist_sync_fn": lambda tensor, group: [tensor, tensor], "distributed_available": lambda: True}
    for step in (
        metric.reset,
        lambda: metric(**make_subject_batch(name, 14)),
        lambda: metric.merge_state(make_updated_subject(name, 7, 14)),
        lambda: metric.load_state_dict(saved),
        metric.compute,
        lambda: metric.sync(**two_ranks),
        metric.unsync,
        metric.cpu,
        lambda: metric(**make_subject_batch(name, 7)),
    ):
        step()
        assert (
            get_state_address(metric) == next(iter(metric.metric_state.values())).data_ptr() == state_tensor.data_ptr()
        )
    assert get_results(metric) == get_results(make_updated_subject(name))
    metric.load_state_dict(saved)
    assert get_results(metric) == report.to_dict() == early_results


def test_fused_members_keep_their_addresses_and_count_a_batch_once(name):
    members = {prefix: build_subject(name, prefix=prefix) for prefix in "ab"}
    collection = MetricCollection(members)
    before = list(map(get_state_address, members.values()))
    for _ in range(2):
        collection.reset()
        collection.update(**make_subject_batch(name, 0, 7))
        collection(**make_subject_batch(name, 7, 14))
        collection.update(**make_subject_batch(name, 14, 18))
        collection(**make_subject_batch(name, 18))
        assert len(collection.compute_groups) == 1
        assert [get_results(member) for member in members.values()] == [get_results(make_updated_subject(name))] * 2
        assert list(map(get_state_address, members.values())) == before


@pytest.mark.cuda
def test_an_update_can_be_captured_in_a_cuda_graph():
    name = "GeneStructureMetrics"
    metric = build_subject(name, backend="triton").cuda()
    graph = torch.cuda.CUDAGraph()
    preds = PREDS[:7].cuda()
    target = TARGET[:7].cuda()
    metric.update(preds, target)  # compiles and checks the kernels
    with torch.cuda.graph(graph):
        metric.update(preds, target)
    for _ in range(2):
        metric.reset()
        metric(PREDS[:7].cuda(), TARGET[:7].cuda())
        for first in (7, 14):
            preds.copy_(PREDS[first : first + 7])
            target.copy_(TARGET[first : first + 7])
            graph.replay()
        assert get_results(metric) == get_results(make_updated_subject(name))


def test_a_label_config_loads_as_part_of_a_checkpoint(tmp_path):
    torch.save({"config": LabelConfig.preset("bend")}, tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt", weights_only=True) == {"config": LabelConfig.preset("bend")}


def test_incompatible_state_is_rejected_and_changes_nothing(name):
    metric = make_updated_subject(name)
    other = make_updated_subject(name, config=SWAPPED_CONFIG)
    for candidate in (metric, other):
        candidate.persistent(True)
    with pytest.raises(ValueError, match="other labels"):
        metric.merge_state(other)
    with pytest.raises(ValueError, match="other labels"):
        metric.load_state_dict(other.state_dict(), strict=False)
    state = metric.state_dict()
    counts = next(iter(state))
    for damaged in (state[counts][:-1], state[counts].float()):
        with pytest.raises(ValueError, match="damaged"):
            metric.load_state_dict({**state, counts: damaged})
    state[counts][0] = 4
    with pytest.raises(ValueError, match="layout 4"):
        metric.load_state_dict(state)
    assert get_results(metric) == get_results(make_updated_subject(name))


@pytest.mark.parametrize("details", [False, True])
def test_forward_gives_the_batch_and_survives_an_error(name, details):
    metric = make_updated_subject(name, 0, 7, details=details)
    with pytest.raises(ValueError, match="target holds 9"):
        metric(**{**make_subject_batch(name), "target": TARGET * 0 + 9})
    assert to_floats(metric(**make_subject_batch(name, 7))) == to_floats(make_updated_subject(name, 7).compute())
    assert get_results(metric) == get_results(make_updated_subject(name, details=details))


def test_a_deferred_error_lasts_until_reset(name, monkeypatch):
    monkeypatch.setattr("gtbench_torch.metrics._metric.is_distributed_run", lambda: True)
    metric = build_subject(name)
    metric.update(**{**make_subject_batch(name), "preds": PREDS * 0 + 9})
    metric.update(**make_subject_batch(name))
    for call in (metric.compute, metric.report, metric.compute):
        with pytest.raises(ValueError, match="preds holds 9"):
            call()
    metric.reset()
    metric.update(**make_subject_batch(name))
    assert get_results(metric) == get_results(make_updated_subject(name))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("details", [False, True])
def test_state_made_in_inference_mode_works_outside_it(name, backend, details):
    with torch.inference_mode():
        metric = make_updated_subject(name, backend=backend, details=details)
        metric.reset()
        metric.update(**make_subject_batch(name, 0, 7))
    with pytest.raises(ValueError, match="preds holds 9"):
        metric.update(**{**make_subject_batch(name), "preds": PREDS * 0 + 9})
    metric.update(**make_subject_batch(name, 7, 14))
    metric(**make_subject_batch(name, 14))
    assert get_results(metric) == get_results(make_updated_subject(name, details=details))


def test_dtype_casts_do_not_change_counts(name):
    metric = make_updated_subject(name, 0, 7, details=True)
    metric.set_dtype(torch.half)
    torch.nn.Sequential(metric).to(torch.bfloat16).half().type(torch.float16)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            metric.update(**make_subject_batch(name, 7))
            values = metric.compute()
    finally:
        torch.set_default_dtype(torch.float32)
    assert to_floats(values) == to_floats(make_updated_subject(name).compute())
    assert {(value.dtype, value.dim()) for value in values.values()} == {(torch.float64, 0)}


@pytest.mark.parametrize("name", [name for name in NAMES if name != "Stitched"])  # which counts a repeat once
def test_huge_totals_give_the_same_ratios(name):
    metric = make_updated_subject(name)
    before = to_floats(metric.compute())
    for _ in range(28):
        metric.merge_state(metric.clone())
    assert metric.report().n_sequences == 21 * 2**28
    assert to_floats(metric.compute()) == pytest.approx(before, rel=1e-12)


def test_one_key_can_be_tracked(name):
    key = find_discriminating_key(name)
    metric = build_subject(name, key=key)
    with pytest.raises(RuntimeError, match="higher_is_better"):
        metric.higher_is_better = True
    tracker = MetricTracker(metric, maximize=None)
    values = []
    for stop in (7, 21):
        tracker.increment()
        tracker.update(**make_subject_batch(name, 0, stop))
        values.append(float(make_updated_subject(name, 0, stop).compute()[key]))
    assert float(tracker.best_metric()) == (max if metric.higher_is_better else min)(values)


def test_plot_draws_one_result_or_a_series(name):
    metric = make_updated_subject(name)
    key = find_discriminating_key(name)
    values = to_floats(metric.compute())
    figure, axes = metric.plot()
    drawn = {label.get_text(): bar.get_width() for label, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)}
    assert drawn
    assert drawn.items() <= values.items()
    axes.clear()
    series = [make_updated_subject(name, 0, stop, key=key).compute() for stop in (7, 21)]
    assert build_subject(name, key=key).plot(series, ax=axes) == (figure, axes)
    assert list(axes.lines[0].get_ydata()) == [float(value) for value in series]
    pyplot.close(figure)


def test_higher_is_better_follows_the_key():
    keys = ("perfect_boundary_hit_f1", "spurious_per_kb", "transcript_missed_rate", "segment_count_delta_mean", None)
    assert [GeneStructureMetrics(CONFIG, key=key).higher_is_better for key in keys] == [True, False, False, None, None]


def test_keys_depend_on_no_data_and_nan_only_on_request(name):
    assert to_floats(build_subject(name).compute()) == dict.fromkeys(make_updated_subject(name).compute(), 0)
    assert all(map(math.isnan, build_subject(name, zero_division=math.nan).compute().values()))


def test_no_two_families_share_a_key():
    family_keys = [
        key
        for name in NAMES
        if name not in ("GeneStructureMetrics", "Stitched")
        for key in build_subject(name).compute()
    ]
    assert sorted(family_keys) == sorted(build_subject("GeneStructureMetrics").compute())


def test_a_misspelt_keyword_is_rejected(name):
    metric = build_subject(name)
    for call in (metric.update, metric):
        with pytest.raises(TypeError, match="masks"):
            call(**make_subject_batch(name), masks=TARGET > 0)


def test_deterministic_mode_gives_the_same_counts_in_the_same_memory(name):
    def run_profiled():
        with torch.profiler.profile(profile_memory=True) as profile:
            metric = make_updated_subject(name, backend="torch")
            values = to_floats(metric.compute())
        return values, sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    default_values, default_bytes = run_profiled()
    torch.use_deterministic_algorithms(True)
    try:
        values, used_bytes = run_profiled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert values == default_values
    assert 0 < used_bytes < 2 * default_bytes


@pytest.mark.parametrize("call", ["update", "__call__"])
def test_a_compiled_step_compiles_once(name, call):
    torch.compiler.reset()
    metric = build_subject(name)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def step(preds, target, extra):
        getattr(metric, call)(preds + 0, target, **extra)

    def run_step(first):
        extra = {
            "ids": torch.arange(first, first + 3),
            **({"starts": torch.zeros(3).long()} if name == "Stitched" else {}),
        }
        step(PREDS[first : first + 3].clone(), TARGET[first : first + 3].clone(), extra)

    run_step(0)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for first in range(3, 21, 3):
            run_step(first)
    assert len(graphs) == 1
    assert get_results(metric) == get_results(make_updated_subject(name))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: m.clone(), lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_complete_and_independent(name, duplicate):
    original = make_updated_subject(name, 0, 7, details=True)
    metric_copy = duplicate(original)
    metric_copy.update(**make_subject_batch(name, 7))
    assert get_results(metric_copy) == get_results(make_updated_subject(name, details=True))
    assert get_results(original) == get_results(make_updated_subject(name, 0, 7, details=True))


def test_a_metric_made_on_the_meta_device_works(name):
    with torch.device("meta"):
        model = torch.nn.Sequential(build_subject(name))
    (metric,) = model.to_empty(device="cpu")
    for _ in range(2):
        metric.update(**make_subject_batch(name))
        assert get_results(metric) == get_results(make_updated_subject(name))
        metric.reset()


@pytest.mark.parametrize("padding", [255, -100])
def test_batching_order_and_padding_change_nothing(name, padding):
    metric = build_subject(name, ignore_index=padding)
    for rows in torch.randperm(21, generator=torch.Generator().manual_seed(0)).split(4):
        preds, target = (
            torch.nn.functional.pad(track[rows], (0, int(rows[0])), value=value)
            for track, value in ((PREDS, 77), (TARGET, padding))
        )
        metric.update(**make_update_arguments(name, preds, target, rows.tolist()))
    metric.update(**make_subject_batch(name, 0, 0))
    assert get_results(metric) == get_results(make_updated_subject(name))


def parse_tracks(*rows):
    return torch.tensor([["BEI".index(letter) for letter in row] for row in rows])


def test_recall_falls_after_a_missed_batch():
    metric = RegionDiscovery(CONFIG, key="neighborhood_hit_recall")
    metric.update(parse_tracks("BEEB"), parse_tracks("BEEB"))
    assert metric.compute() == 1
    metric.update(parse_tracks("BBBB"), parse_tracks("BEEB"))
    assert metric.compute() == 0.5


def test_false_exon_on_empty_row_lowers_precision():
    assert (
        RegionDiscovery(CONFIG)(parse_tracks("BEB", "BEB"), parse_tracks("BEB", "BBB"))["neighborhood_hit_precision"]
        == 0.5
    )


def test_runs_of_adjacent_rows_are_not_merged():
    metric = RegionDiscovery(CONFIG)
    metric.update(parse_tracks("BEE", "EEB"), parse_tracks("BEE", "EEB"))
    assert metric.tp.tolist() == [2] * 4
    assert StructuralCoherence(CONFIG)(parse_tracks("EEEEE"), parse_tracks("EEIEE"))["exon_chain_match_rate"] == 0
