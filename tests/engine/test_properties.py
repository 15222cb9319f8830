"""Every back end equals the plain-loop reference, on every family that the reference has."""

import itertools

import oracle
import pytest
import torch
from generated import IGNORE_INDEX, LABEL_CONFIGS, Rows, build_overlap_chain, generate_label_rows
from helpers import (
    FLOATS,
    LAYOUTS,
    SIGNED,
    UNSIGNED,
    DeviceWaits,
    Engine,
    assert_contains,
    drop_keys,
    make_strided_view,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from gtbench_torch import GeneStructureMetrics, LabelConfig
from gtbench_torch._limits import LIMITS

PLAIN = LABEL_CONFIGS["plain"]
#: Each setting takes seconds to compile, so the simulator keeps to one. The expected cases give it the others.
SIMULATED = "utr, cds scope"

pytestmark = pytest.mark.filterwarnings("ignore:.*malformed")

seeds = st.integers(0, 2**32)
# Hypothesis starts with the first of each choice, and the simulator gets few turns: so the richest comes first.
BY_RICHNESS = sorted(LABEL_CONFIGS.values(), key=len, reverse=True)
dtypes = st.sampled_from(SIGNED + UNSIGNED + FLOATS)
layouts = st.sampled_from(LAYOUTS)


def run_property(engine, examples, simulated_examples=3):
    """Run the decorated function at once, on drawn data."""

    def run(check):
        settings(max_examples=simulated_examples if engine.simulated else examples)(given(st.data())(check))()

    return run


def draw_setting(data, engine, choices):
    """Triton compiles kernels for each setting. `test_many_rows` and the expected cases give it the others."""
    return choices[0] if engine.backend == "triton" else data.draw(st.sampled_from(choices))


def draw_config(data, engine):
    return LABEL_CONFIGS[SIMULATED] if engine.simulated else draw_setting(data, engine, BY_RICHNESS)


def draw_rows(data, engine, label_config):
    rows, length = (
        (st.integers(5, 8), st.integers(30, 50)) if engine.simulated else (st.integers(1, 8), st.integers(1, 90))
    )
    return generate_label_rows(data.draw(seeds), label_config, data.draw(rows), data.draw(length))


def make_metric(engine, label_config, details=True, **options):
    options |= {"metrics": "all", "ignore_index": IGNORE_INDEX, "backend": engine.backend, "details": details}
    return GeneStructureMetrics(LabelConfig(**label_config), **options).to(engine.device)


def to_tensors(engine, rows):
    return [torch.tensor(track, device=engine.device) for track in rows]


_expected = {}  # the reference takes longer than a back end, and each back end asks for the same


def compute_expected(rows, label_config, **options):
    if (key := repr((rows, label_config, options))) not in _expected:
        _expected[key] = oracle.evaluate(*rows[:2], label_config, None, rows.mask, IGNORE_INDEX, **options)
    return _expected[key]


def drop_details(result):
    """Return `result` without per-sequence lists, macro averages and extremes, as from a fixed-size state."""
    result = drop_keys(result, "_macro", "min", "max", "by_boundary")
    fixed_size = ("confusion_matrix", "gt_frame_counts", "position_bias")
    for family in result.keys() & oracle.FAMILIES.keys():
        result[family] = {
            k: v for k, v in result[family].items() if not isinstance(v, list) or k.startswith(fixed_size)
        }
    return result


def check_against_oracle(engine, rows, label_config, details=True, inputs=None, **options):
    metric = make_metric(engine, label_config, details, **options)
    metric.update(*(inputs or to_tensors(engine, rows)))
    options.pop("class_dim", None)
    result = compute_expected(rows, label_config, **options)
    assert_contains(metric.report().to_dict(), result if details else drop_details(result))


def make_unmasked_rows(preds, target):
    return Rows(preds, target, [[True] * len(row) for row in target])


@pytest.mark.parametrize("name", LABEL_CONFIGS)
def test_many_rows(engine, name):
    """One large batch, which is checked to hold every transcript class and every kind of transition."""
    if engine.simulated and name != SIMULATED:
        pytest.skip("too much to compile")
    rows = generate_label_rows(0, LABEL_CONFIGS[name], 400, 50)
    result = compute_expected(rows, LABEL_CONFIGS[name])
    assert all(result["STRUCTURAL_COHERENCE"]["transcript_match_distribution"].values())
    assert all(result["STRUCTURAL_COHERENCE"].get("splice_site_results", {}).values())
    for kind in ("late_catchup", "premature", "spurious"):
        assert any(map(any, result["false_transitions"][kind]["INTRON"]))
    check_against_oracle(engine, rows, LABEL_CONFIGS[name], details=True)
    check_against_oracle(engine, rows, LABEL_CONFIGS[name], details=False, infer_introns=True)


@pytest.mark.parametrize("details", [False, True], ids=["totals", "details"])
@pytest.mark.parametrize("infer_introns", [False, True], ids=["as given", "infer_introns"])
def test_labels_match_oracle(engine, details, infer_introns):
    if engine.simulated and details and infer_introns:
        pytest.skip("too much to compile")

    @run_property(engine, 25)
    def _(data):
        label_config = draw_config(data, engine)
        check_against_oracle(
            engine, draw_rows(data, engine, label_config), label_config, details, infer_introns=infer_introns
        )


@pytest.mark.parametrize("truncated", ["skip", "score"])
def test_gene_unit_matches_oracle(engine, truncated):
    if engine.simulated:
        pytest.skip("too much to compile")

    @run_property(engine, 30)
    def _(data):
        label_config = draw_config(data, engine)
        tolerance = draw_setting(data, engine, [3, 0, 1, 2, "any"])
        options = {"unit": "gene", "truncated": truncated, "terminal_tolerance": tolerance}
        check_against_oracle(engine, draw_rows(data, engine, label_config), label_config, **options)


def test_types_and_views(engine):
    @run_property(engine, 40)
    def _(data):
        label_config = draw_config(data, engine)
        rows = draw_rows(data, engine, label_config)
        types = data.draw(st.tuples(dtypes, dtypes, st.just(torch.bool) | dtypes))
        inputs = [
            make_strided_view(t.to(dtype), data.draw(layouts))
            for t, dtype in zip(to_tensors(engine, rows), types, strict=True)
        ]
        check_against_oracle(engine, rows, label_config, details=False, inputs=inputs)


def test_scores_match_oracle(engine):
    """Scores take few values, so most maxima are ties."""

    @run_property(engine, 40)
    def _(data):
        label_config = draw_config(data, engine)
        rows = draw_rows(data, engine, label_config)
        preds, target, mask = map(torch.tensor, rows)
        channels = torch.arange(len(oracle.Scheme(label_config).role_of))
        generator = torch.Generator().manual_seed(data.draw(seeds))
        below = torch.randint(2, (*preds.shape, len(channels)), generator=generator) + (channels < preds[..., None])
        scores = (0.5 - below * (channels != preds[..., None])).to(data.draw(st.sampled_from(FLOATS)))
        scores[~mask | (target == IGNORE_INDEX)] = torch.nan
        if data.draw(st.booleans(), label="one-hot target"):
            target = (target[..., None] == channels).to(data.draw(dtypes))
        class_dim = data.draw(st.sampled_from([1, 2]))
        inputs = [t.movedim(2, class_dim) if t.dim() == 3 else t for t in (scores, target, mask)]
        inputs = [make_strided_view(track.to(engine.device), data.draw(layouts)) for track in inputs]
        check_against_oracle(engine, rows, label_config, details=False, inputs=inputs, class_dim=class_dim)


def test_reversed_rows(engine):
    @run_property(engine, 25)
    def _(data):
        label_config = draw_config(data, engine)
        rows = draw_rows(data, engine, label_config)
        reverse = [data.draw(st.booleans()) != (row == 0) for row in range(len(rows.target))]
        reversed_rows = [
            [row[::-1] if is_reversed else row for row, is_reversed in zip(track, reverse, strict=True)]
            for track in rows
        ]
        inputs = [*to_tensors(engine, reversed_rows), None, torch.tensor(reverse, device=engine.device)]
        check_against_oracle(engine, rows, label_config, details=False, inputs=inputs)


def test_any_batching_gives_the_same_result(engine):
    @run_property(engine, 25)
    def _(data):
        label_config = draw_config(data, engine)
        details = data.draw(st.booleans())
        rows = draw_rows(data, engine, label_config)
        cuts = data.draw(st.lists(st.integers(1, len(rows.target)), min_size=1, max_size=4))
        single_batch, multi_batch = (make_metric(engine, label_config, details) for _ in range(2))
        single_batch.update(*to_tensors(engine, rows))
        for start, stop in itertools.pairwise([0, *sorted(cuts), None]):
            padding = data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
            multi_batch.update(
                *(torch.nn.functional.pad(track[start:stop], padding) for track in to_tensors(engine, rows))
            )
        assert multi_batch.report().to_dict() == single_batch.report().to_dict()


@pytest.mark.parametrize("details", [False, True], ids=["totals", "details"])
class TestDegenerateBatches:
    def test_rows_of_one_position(self, engine, details):
        preds, target = zip(*itertools.product([[0], [1], [2]], [[0], [1], [2], [IGNORE_INDEX]]), strict=True)
        check_against_oracle(engine, make_unmasked_rows(preds, target), PLAIN, details)

    @pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0), (0,)], ids=str)
    def test_empty(self, engine, details, shape):
        empty = torch.zeros(shape, dtype=torch.int64, device=engine.device)
        check_against_oracle(engine, make_unmasked_rows([], []), PLAIN, details, inputs=[empty, empty])

    def test_nothing_scored(self, engine, details):
        rows = Rows([[99] * 4] * 2, [[IGNORE_INDEX] * 4, [1] * 4], [[True] * 4, [False] * 4])
        check_against_oracle(engine, rows, PLAIN, details)


def build_overlap_chain_rows(all_overlaps):
    pairs = [pair[::step] for pair in map(build_overlap_chain, all_overlaps) for step in (1, -1)]
    length = max(len(preds) for preds, _ in pairs)
    tracks = zip(*pairs, strict=True)
    return make_unmasked_rows(
        *([[int(role == "EXON") for role in row] + [0] * (length - len(row)) for row in t] for t in tracks)
    )


def test_every_short_chain_of_overlaps(engine):
    """All orders and ties. With details, each row has its own weight in the macro averages."""
    chains = [chain for size in range(1, 6) for chain in itertools.product([1, 2, 3], repeat=size)]
    check_against_oracle(engine, build_overlap_chain_rows(chains), PLAIN)


def test_long_overlap_chains(engine):
    """Whether a pair is matched depends on the far end of the chain, many tiles away."""
    rising = list(range(1, 151))
    chains = [rising, [2] * 150, rising[::-1], rising[1:], rising + rising[::-1], rising[::-1] + rising]
    chains.append(sorted(rising * 2))
    check_against_oracle(engine, build_overlap_chain_rows(chains), PLAIN, details=False)


def test_changes_on_tile_edges(engine):
    """Every position is a run, so each edge of each tile has a change on it, in the input and in every table."""
    length = 4200
    target = [[1, 2] * (length // 2), [0, 1] * (length // 2)]
    preds = [[1, 2] * (length // 2), ([1, 1, 0] * length)[:length]]
    check_against_oracle(engine, make_unmasked_rows(preds, target), PLAIN, details=False)


@pytest.mark.parametrize("capacity", [200, 700])
@pytest.mark.parametrize("may_wait", [False, True], ids=["wait-free", "waiting"])
def test_triton_with_more_runs_than_fit_a_partition(engine, capacity, may_wait, monkeypatch):
    """Partitions of several rows, or of less than one. A bad value in the last keeps the first from being counted."""
    if engine.backend != "triton":
        pytest.skip("other back ends partition on the host")
    monkeypatch.setattr("gtbench_torch._ops.count.triton.CompiledProgram.get_run_capacity", lambda *_: capacity)
    if may_wait:
        LIMITS.max_asynchronous_length = 1
    preds, target = torch.randint(3, (2, 4, 300), generator=torch.Generator().manual_seed(0))
    check_against_oracle(engine, make_unmasked_rows(preds.tolist(), target.tolist()), PLAIN, details=False)
    metric = make_metric(engine, PLAIN, details=False)
    preds[-1, -1] = 7
    metric.update(*to_tensors(engine, make_unmasked_rows(preds.tolist(), target.tolist())))
    with pytest.raises(ValueError, match="preds holds 7"):
        metric.compute()
    (state,), (fresh,) = (each.metric_state.values() for each in (metric, make_metric(engine, PLAIN, details=False)))
    assert (state != fresh).count_nonzero() == 1  # the error code


@pytest.mark.parametrize("scores", [False, True], ids=["labels", "scores"])
def test_only_triton_never_waits_for_the_device(engine, scores, monkeypatch):
    label_config = LABEL_CONFIGS[SIMULATED]
    rows = generate_label_rows(1, label_config, 2, 30, has_masked_runs=False)
    preds, target, mask = to_tensors(engine, rows)
    if scores:
        preds = torch.nn.functional.one_hot(preds, len(oracle.Scheme(label_config).role_of)).float()
    reverse = torch.zeros(2, dtype=torch.bool, device=engine.device) if scores else None
    metric = make_metric(engine, label_config, details=False, infer_introns=scores)
    metric.update(preds, target, mask & False, reverse=reverse)  # a first use may check the kernels, and waits for that
    with monkeypatch.context() as patch, DeviceWaits.watch() as waits:
        # Alone on the CPU, `update` checks for error codes at once. With other ranks it takes the path of a GPU.
        patch.setattr("gtbench_torch.metrics._metric.is_distributed_run", lambda: True)
        metric.update(preds, target, mask, reverse=reverse)
    # The other back ends do read values on the host, which shows that the watch works.
    assert bool(waits) == (engine.backend != "triton"), waits
    assert_contains(metric.report().to_dict(), drop_details(compute_expected(rows, label_config, infer_introns=scores)))


class TensorOperations(TorchDispatchMode):
    """Lists those that would launch a kernel: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.operation_names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.name():
            self.operation_names.append(func.name())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("scores", [False, True], ids=["labels", "scores"])
def test_a_default_triton_update_takes_8_launches_at_most(scores, monkeypatch):
    monkeypatch.setattr(GeneStructureMetrics, "_should_defer_errors", lambda *_: True)  # as on a GPU
    target = torch.zeros(2, 30, dtype=torch.int64)
    batch = torch.zeros(2, 5, 30, dtype=torch.bfloat16) if scores else target, target, target == 0
    pytest.importorskip("triton")
    with Engine("triton", "cpu").running() as gpu:
        config = LabelConfig(**LABEL_CONFIGS["spliced"])
        metric = GeneStructureMetrics(config, ignore_index=IGNORE_INDEX, backend="triton")
        metric.update(*batch)  # copies the table of labels to the device
        gpu.launches.clear()
        with TensorOperations() as operations:
            metric.update(*batch)
    assert operations.operation_names == []
    assert 4 <= len(gpu.launches) <= 8


@pytest.mark.cuda
def test_cuda_sees_no_wait_in_a_triton_update():
    engine = Engine("triton", "cuda")
    label_config = LABEL_CONFIGS["spliced"]
    inputs = to_tensors(engine, generate_label_rows(2, label_config, 8, 500))
    metric = make_metric(engine, label_config, details=False)
    metric.update(*inputs)  # loads the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
