"""Each back end's `encode` and `count` against reference implementations in plain Python."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
import torch
from helpers import FLOATS, LAYOUTS, SIGNED, UNSIGNED, make_strided_view

from gtbench_torch._limits import LIMITS
from gtbench_torch._ops.backends import load_backend
from gtbench_torch._ops.count.columns import Column, ColumnTable, Program, add_to_totals, where
from gtbench_torch._ops.encode.types import Batch, Codebook, Source, unpack_error_code

# Id 3 has no role, and ids 1 and 2 share one.
ONE_STRAND = {0: (1,), 1: (2,), 2: (2,), 4: (3,), 5: (9,)}
TWO_STRANDS = {0: (1, 1), 1: (2, 1), 2: (3, 1), 4: (1, 2), 5: (1, 3)}
IDS = list(ONE_STRAND)
CLASSES = 6
# Lengths around a word of codes, a Numba block, and Triton's tiles.
SHAPES = [
    (1, 1),
    (19, 1),
    (2, 2),
    (3, 7),
    (2, 16),
    (1, 64),
    (1, 65),
    (2, 63),
    (1, 131),
    (2, 2048),
    (3, 2049),
    (1, 8191),
]


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fill new tensors with 85: fresh memory is often zero, which would hide a read of uninitialized values."""
    empty = torch.empty
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(85))
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: new_empty(*args, **kwargs).fill_(85))


def make_run_labels(seed, shape=(3, 37), values=IDS, change=0.3):
    """Return random labels from `values` that are redrawn at each position with probability `change`."""
    rng = np.random.default_rng(seed)
    size = math.prod(shape)
    return torch.from_numpy(rng.choice(values, size + 1)[np.cumsum(rng.random(size) < change)].reshape(shape))


def encode_in_python(preds, target, mask=None, reverse=None, ignore_index=None, codes=ONE_STRAND):
    """Return the expected runs of the label tracks, as (start, target code, predicted code)."""
    expected_runs = []
    position = 0
    preds = preds.tolist()
    target = target.tolist()
    mask = None if mask is None else mask.tolist()
    for row, strand in itertools.product(range(len(target)), range(len(codes[0]))):
        columns = range(len(target[row]))
        previous_codes = None
        for column in reversed(columns) if bool(reverse and reverse[row]) != bool(strand) else columns:
            if (mask is None or mask[row][column]) and target[row][column] != ignore_index:
                current_codes = codes[target[row][column]][strand], codes[preds[row][column]][strand]
            else:
                current_codes = 0, 0
            if current_codes != previous_codes:
                expected_runs.append((position, *current_codes))
            previous_codes = current_codes
            position += 1
        expected_runs.append((position, 0, 0))
    return expected_runs


def encode_with_engine(
    engine, preds, target, mask=None, reverse=None, ignore_index=None, codes=ONE_STRAND, layouts=None
):
    """Return the unpacked runs that `engine` encodes, and the unpacked error code or None."""
    tracks = [
        None if track is None else make_strided_view(track.to(engine.device), layout)
        for track, layout in zip((preds, target, mask), layouts or ["contiguous"] * 3, strict=True)
    ]
    reverse = None if reverse is None else torch.tensor(reverse, dtype=torch.uint8, device=engine.device)
    state = torch.tensor([7, 0, 7], device=engine.device)
    packed_runs = load_backend(engine.backend).encode(Batch(*tracks, reverse, Codebook(codes, ignore_index)), state, 1)
    before, error_code, after = state.tolist()
    assert (before, after) == (7, 7)
    unpacked = [(run >> 8, run >> 4 & 15, run & 15) for run in packed_runs.tolist()]
    return unpacked, unpack_error_code(error_code) if error_code else None


def check_labels(engine, preds, target, layouts=None, **options):
    assert encode_with_engine(engine, preds, target, layouts=layouts, **options) == (
        encode_in_python(preds, target, **options),
        None,
    )


def make_scores_for_labels(labels, dtype, seed=0):
    """Return scores [B, L, C] of either sign whose argmax is `labels`. Later channels often tie with it."""
    generator = torch.Generator().manual_seed(seed)
    best = torch.randint(-3, 4, (*labels.shape, 1), generator=generator)
    gaps = torch.randint(0, 3, (*labels.shape, CLASSES), generator=generator)
    channel = torch.arange(CLASSES)
    return ((best - (gaps + (channel < labels[..., None])) * (channel != labels[..., None])) / 4).to(dtype)


def to_one_hot(labels):
    return (labels[..., None] == torch.arange(CLASSES)).long()


class TestEncode:
    def test_worked_example(self, engine):
        target = torch.tensor([[0, 1, 2, 2, -100], [4, 4, -100, 4, 4]])
        preds = torch.tensor([[0, 0, 1, 2, 77], [4, 4, 4, 4, 5]])
        first_row = [(0, 1, 1), (1, 2, 1), (2, 2, 2), (4, 0, 0), (5, 0, 0)]
        second_row = [(5, 3, 3), (7, 0, 0), (8, 3, 3), (9, 3, 9), (10, 0, 0)]
        assert encode_with_engine(engine, preds, target, ignore_index=-100) == (first_row + second_row, None)

    @pytest.mark.parametrize("shape", SHAPES, ids=str)
    @pytest.mark.parametrize("change", [0.0, 0.1, 1.0])
    def test_labels_of_any_shape_match_the_reference(self, engine, shape, change):
        check_labels(engine, make_run_labels(0, shape, change=change), make_run_labels(1, shape, change=change))

    @pytest.mark.parametrize("edge", [8, 32, 64, 128, 1024, 2048, 4096, 8192])
    def test_changes_beside_tile_edges(self, engine, edge):
        for position in (edge - 1, edge, edge + 1):
            step = (torch.arange(edge + 3) >= position).long()[None]
            check_labels(engine, step, torch.zeros_like(step))
        check_labels(engine, torch.zeros_like(step), step.roll(-2), mask=1 - step)

    @pytest.mark.parametrize("dtype", SIGNED + UNSIGNED + FLOATS, ids=str)
    def test_labels_of_any_dtype_match_the_reference(self, engine, dtype):
        preds = make_run_labels(2, (2, 70))
        target = make_run_labels(3, (2, 70), [*IDS, 100])
        mask = make_run_labels(4, (2, 70), [0, 1, 1])
        actual = encode_with_engine(engine, preds.to(dtype), target.to(dtype), mask.to(dtype), ignore_index=100)
        assert actual == (encode_in_python(preds, target, mask, ignore_index=100), None)

    @pytest.mark.parametrize("shift", range(len(LAYOUTS)))
    @pytest.mark.parametrize("codes", [ONE_STRAND, TWO_STRANDS], ids=["one strand", "two strands"])
    @pytest.mark.parametrize("reverse", [None, [1, 0, 1]], ids=["forward", "reverse"])
    def test_views_strands_and_directions(self, engine, shift, codes, reverse):
        layouts = (LAYOUTS * 2)[shift : shift + 3]
        for shape in (3, 37), (3, 2100):
            target = make_run_labels(5, shape, [*IDS, -100])
            mask = make_run_labels(6, shape, [0, 1, 1]).to(torch.uint8)
            options = {"mask": mask, "reverse": reverse, "ignore_index": -100, "codes": codes}
            check_labels(engine, make_run_labels(7, shape), target, layouts, **options)

    def test_broadcast_tracks(self, engine):
        preds = make_run_labels(8, (1, 70)).to(engine.device)
        target = make_run_labels(9, (3, 1)).to(engine.device)
        batch = Batch(preds.expand(3, 70), target.expand(3, 70), None, None, Codebook(ONE_STRAND, None))
        packed_runs = load_backend(engine.backend).encode(batch, batch.target.new_zeros(1), 0)
        expected = [
            start << 8 | target_code << 4 | pred
            for start, target_code, pred in encode_in_python(batch.preds, batch.target)
        ]
        assert packed_runs.tolist() == expected

    @pytest.mark.parametrize("ignore_index", [-100, -1, 0, 2, 3, 255, 2**40])
    def test_ignore_index_gives_masked_runs(self, engine, ignore_index):
        check_labels(
            engine, make_run_labels(10), make_run_labels(11, values=[*IDS, ignore_index]), ignore_index=ignore_index
        )

    def test_unscored_rows_give_only_masked_runs(self, engine):
        expected = ([(0, 0, 0), (20, 0, 0), (20, 0, 0), (40, 0, 0)], None)
        garbage = torch.full((2, 20), -100)
        assert encode_with_engine(engine, garbage, garbage, ignore_index=-100) == expected
        assert (
            encode_with_engine(engine, garbage, garbage, mask=make_run_labels(0, (2, 20), [0, 1]), ignore_index=-100)
            == expected
        )
        assert encode_with_engine(engine, garbage, garbage, mask=torch.zeros(2, 20, dtype=torch.uint8)) == expected

    @pytest.mark.parametrize("garbage", [3, -7, 1e30, 0.5, math.nan, math.inf])
    def test_unscored_positions_may_hold_anything(self, engine, garbage):
        preds = make_run_labels(12)
        target = make_run_labels(13, values=[*IDS, -100])
        mask = make_run_labels(14, values=[0, 1])
        corrupt_preds = preds.float().masked_fill((mask == 0) | (target == -100), garbage)
        actual = encode_with_engine(
            engine, corrupt_preds, target.float().masked_fill(mask == 0, garbage), mask, ignore_index=-100
        )
        assert actual == (encode_in_python(preds, target, mask, ignore_index=-100), None)

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("layout", ["contiguous", "transposed", "window"])
    @pytest.mark.parametrize("shape", [(3, 37), (3, 1101)], ids=str)
    def test_scores_encode_as_their_argmax(self, engine, dtype, layout, shape):
        preds = make_run_labels(15, shape)
        target = make_run_labels(16, shape, [*IDS, -100])
        scores = make_scores_for_labels(preds, dtype).masked_fill((target == -100)[..., None], math.nan)
        actual = encode_with_engine(engine, scores, target, ignore_index=-100, layouts=[layout, "contiguous", None])
        assert actual == (encode_in_python(preds, target, ignore_index=-100), None)

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("shape", [(2, 1100), (3, 2104), (3, 2101)], ids=str)
    def test_scores_with_classes_in_the_middle(self, engine, dtype, shape):
        preds = make_run_labels(17, shape)
        target = make_run_labels(18, shape)
        scores = make_scores_for_labels(preds, dtype).transpose(1, 2).contiguous().to(engine.device).transpose(1, 2)
        batch = Batch(scores, target.to(engine.device), None, None, Codebook(ONE_STRAND, None))
        packed_runs = load_backend(engine.backend).encode(batch, batch.target.new_zeros(1), 0)
        expected = [
            start << 8 | target_code << 4 | pred for start, target_code, pred in encode_in_python(preds, target)
        ]
        assert packed_runs.tolist() == expected

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_argmax_handles_infinities_and_signed_zeros(self, engine, dtype):
        inf = math.inf
        tiny = torch.finfo(dtype).tiny
        huge = torch.finfo(dtype).max
        scores = [[-inf, -inf], [-inf, -huge], [-0.0, 0.0], [huge, inf], [inf, inf], [0, tiny], [0, -0.0], [-tiny, 0]]
        # Two rows, because Numba has a separate path for a tensor's end. Triton has one for full tiles.
        for repeats in 1, 300:
            preds = torch.tensor([[0, 1] * 4 * repeats] * 2)
            actual = encode_with_engine(engine, torch.tensor([scores * repeats] * 2, dtype=dtype), preds * 0)
            assert actual == (encode_in_python(preds, preds * 0), None)

    @pytest.mark.parametrize("classes", [16, 17])
    def test_argmax_at_and_above_the_vector_length(self, engine, classes):
        codes = {label: (label % 9 + 1,) for label in range(classes)}
        preds = torch.arange(2 * classes).view(2, -1)
        preds %= classes
        actual = encode_with_engine(engine, torch.eye(classes)[preds], preds.flip(1), codes=codes)
        assert actual == (encode_in_python(preds, preds.flip(1), codes=codes), None)

    @pytest.mark.parametrize("dtype", SIGNED + UNSIGNED + FLOATS, ids=str)
    def test_a_one_hot_target_encodes_as_its_labels(self, engine, dtype):
        preds = make_run_labels(19)
        target = make_run_labels(20, values=[*IDS, -100])
        actual = encode_with_engine(engine, make_scores_for_labels(preds, torch.float32), to_one_hot(target).to(dtype))
        assert actual == (encode_in_python(preds, target, ignore_index=-100), None)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_scores_and_one_hot_with_every_option(self, engine, layout):
        preds = make_run_labels(21, (2, 23))
        target = make_run_labels(22, (2, 23), [*IDS, -100])
        options = {
            "mask": make_run_labels(23, (2, 23), [0, 1, 1]),
            "reverse": [1, 0],
            "ignore_index": -100,
            "codes": TWO_STRANDS,
        }
        padded = to_one_hot(target).masked_fill((target == -100)[..., None], -100)
        actual = encode_with_engine(
            engine, make_scores_for_labels(preds, torch.float32), padded, layouts=[layout] * 3, **options
        )
        assert actual == (encode_in_python(preds, target, **options), None)

    def test_programs_with_several_tiles(self, engine):
        with engine.override_tile_sizes(programs=4):  # five tiles are enough for three programs
            check_labels(engine, make_run_labels(31, (2, 17_000)), make_run_labels(32, (2, 17_000)))

    def test_large_ids(self, engine):
        codes = {0: (1,), 300: (2,), 65_535: (3,)}
        check_labels(
            engine, make_run_labels(24, values=list(codes)), make_run_labels(25, values=list(codes)), codes=codes
        )

    def test_long_runs(self, engine):
        target = make_run_labels(26, (3, 11_000), [*IDS, -100], change=0.01)
        check_labels(engine, make_run_labels(27, target.shape, change=0.002), target, ignore_index=-100)

    def test_runs_may_exceed_the_initial_capacity(self, engine):
        if engine.backend != "numba":
            pytest.skip("the other back ends allocate exact buffer sizes")
        LIMITS.initial_run_capacity = 1
        check_labels(engine, make_run_labels(28, (2, 150), change=1), make_run_labels(29, (2, 150), change=1))
        assert encode_with_engine(engine, torch.full((2, 40), 3), make_run_labels(30, (2, 40))) == (
            [],
            (Source.PREDS, 3),
        )


class TestInvalidValues:
    """A batch with an invalid value gives no runs, and an error code with the track and the value."""

    @pytest.mark.parametrize("value", [3, 6, -1, -2, -100, 70_000, 2**32, 2**32 + 1, -(2**63)])
    @pytest.mark.parametrize("source", [Source.TARGET, Source.PREDS], ids=lambda source: source.name)
    def test_an_unknown_label_is_reported(self, engine, source, value):
        tracks = {Source.PREDS: make_run_labels(0, (2, 20)), Source.TARGET: make_run_labels(1, (2, 20))}
        tracks[source][1, 7] = value
        assert encode_with_engine(engine, *tracks.values()) == ([], (source, value))

    @pytest.mark.parametrize(
        "position", [0, 31, 32, 63, 64, 65, 139, 1023, 1024, 2047, 2048, 4199, 4200, 8191, 8192, 8399]
    )
    def test_an_invalid_label_is_detected_at_any_position(self, engine, position):
        preds = torch.zeros(2, 4200, dtype=torch.int64)
        preds.view(-1)[position] = 3
        assert encode_with_engine(engine, preds, torch.zeros_like(preds)) == ([], (Source.PREDS, 3))

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("value", [1.5, -0.5, -1.5, math.inf, -math.inf, math.nan])
    def test_a_non_integer_label_is_reported(self, engine, dtype, value):
        target = make_run_labels(2, (1, 20)).to(dtype)
        target[0, 9] = value
        actual_runs, (source, actual) = encode_with_engine(engine, make_run_labels(3, (1, 20)), target, ignore_index=-1)
        assert (actual_runs, source, repr(actual)) == ([], Source.TARGET, repr(value))

    @pytest.mark.parametrize(
        ("dtype", "value", "ignore_index"),
        [
            (torch.uint8, 156, -100),
            (torch.int8, -1, 255),
            (torch.bfloat16, 1000, 1001),
            (torch.uint64, 2**63, -(2**63)),
        ],
        ids=str,
    )
    def test_ignore_index_does_not_wrap_or_round(self, engine, dtype, value, ignore_index):
        target = torch.tensor([[0, value]], dtype=dtype)
        actual = encode_with_engine(engine, torch.zeros(1, 2, dtype=torch.int64), target, ignore_index=ignore_index)
        assert actual == ([], (Source.TARGET, value))

    def test_ignore_index_is_invalid_in_predictions(self, engine):
        actual = encode_with_engine(engine, torch.tensor([[0, -100]]), torch.tensor([[0, 0]]), ignore_index=-100)
        assert actual == ([], (Source.PREDS, -100))

    @pytest.mark.parametrize("value", [2, -1, 0.5])
    def test_a_non_binary_mask_is_reported(self, engine, value):
        labels = torch.zeros(1, 3, dtype=torch.int64)
        assert encode_with_engine(engine, labels, labels, torch.tensor([[1, value, 0]])) == ([], (Source.MASK, value))

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("channel", [0, 2, CLASSES - 1])
    @pytest.mark.parametrize("row", [0, 1])
    @pytest.mark.parametrize("length", [20, 1104])
    def test_a_nan_score_is_reported(self, engine, dtype, channel, row, length):
        scores = make_scores_for_labels(make_run_labels(4, (2, length)), dtype)
        scores[row, 11, 1] = math.inf
        scores[row, 11, channel] = math.nan if channel else -math.nan
        actual_runs, (source, value) = encode_with_engine(engine, scores, make_run_labels(5, (2, length)))
        assert (actual_runs, source, repr(value)) == ([], Source.PREDS, "nan")

    def test_a_channel_without_a_role_is_reported(self, engine):
        valid_labels = torch.tensor([[0, 1, 4]])
        invalid_labels = torch.tensor([[0, 3, 4]])
        assert encode_with_engine(engine, make_scores_for_labels(invalid_labels, torch.float32), valid_labels) == (
            [],
            (Source.PREDS, 3),
        )
        assert encode_with_engine(
            engine, make_scores_for_labels(valid_labels, torch.float32), to_one_hot(invalid_labels)
        ) == (
            [],
            (Source.TARGET, 3),
        )

    @pytest.mark.parametrize("values", [(1, 1), (0, 2), (0.5, 0.5), (1, 0.5), (-1, 1), (math.nan, 0)], ids=str)
    def test_a_target_that_is_not_one_hot_is_reported(self, engine, values):
        target = torch.tensor([[(1.0, 0.0), values, (0.0, 1.0)]])
        actual_runs, (source, _) = encode_with_engine(engine, torch.zeros(1, 3, 2), target)
        assert (actual_runs, source) == ([], Source.ONE_HOT)


def wrap_to_int64(value):
    return (value + 2**63) % 2**64 - 2**63


def count_in_python(program, packed_runs, slot_count):
    """Return the expected totals and outputs of `program`, computed in Python integers."""
    binary = {
        name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "eq", "ne", "lt", "le", "gt", "ge")
    }
    binary |= {"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift}
    binary |= {"div": operator.floordiv, "min": min, "max": max}
    totals = [0] * slot_count
    values = {}

    def get_or_zero(column, row):
        return column[row] if 0 <= row < len(column) else 0

    for step in program.steps:
        size = len(values.get(step.table.source, ()))
        args = [[arg] * size if isinstance(arg, int) else values[arg] for arg in step.args]
        result = []
        match step.op:
            case "runs":
                result = packed_runs
            case "select":
                result = [row for row, flag in enumerate(args[0]) if flag]
            case "index":
                result = range(size)
            case "full":
                result = args[0]
            case "not":
                result = [not flag for flag in args[0]]
            case "where":
                result = [then if flag else otherwise for flag, then, otherwise in zip(*args, strict=True)]
            case "gather":
                result = [get_or_zero(args[0], row) for row in args[1]]
            case "shift":
                result = [get_or_zero(args[0], row + step.args[1]) for row in range(size)]
            case "flip":
                result = reversed(args[0])
            case "cumsum":
                result = itertools.accumulate(args[0])
            case "cummax":
                result = itertools.accumulate(args[0], max)
            case "sort":
                result = sorted(args[0])
            case "sum":
                totals[step.args[1]] += sum(args[0])
            case "histogram":
                for weight, index, offset in zip(*args, strict=True):
                    if weight:
                        totals[offset + index] += weight
            case _:
                result = map(binary[step.op], *args)
        values[step] = [wrap_to_int64(int(value)) for value in result]
    return [wrap_to_int64(total) for total in totals], [values[column] for column in program.outputs]


def make_elementwise_program(table):
    packed_runs = table.source
    a = (packed_runs & 15) - 4
    b = (packed_runs >> 4 & 15) - 4
    small = packed_runs & 3
    flag = a > 0
    other = b > 0
    huge = (packed_runs >> 8) + (1 << 61)
    operations = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    operations += [operator.and_, operator.or_, operator.xor, lambda x, y: x.min(y), lambda x, y: x.max(y)]
    operations += [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
    operands = [(a, b), (a, -2), (a, 3), (huge, a), (a, 1 << 40), (flag, other), (flag, a), (a, flag), (flag, 2)]
    columns = [operation(*pair) for operation in operations for pair in operands]
    columns += [a << small, a >> small, a << 40, huge >> 33, flag << small, flag << 35, flag << other, a >> flag]
    columns += [5 - a, 1 - flag, abs(a), abs(flag), ~flag, ~(flag ^ other), table.index, table.full(-(1 << 50))]
    columns += [where(flag, *pair) for pair in [(a, b), (a, 7), (-1, 1 << 40), (other, ~other), (other, a), (3, other)]]
    return Program([], columns)


def make_cross_row_program(table):
    packed_runs = table.source
    a = (packed_runs & 15) - 4
    start = packed_runs >> 8
    flag = a > 0
    indices = a * 9 + table.index
    columns = []
    for values in (packed_runs, a, flag, table.index, table.full(5), a.cumsum()):
        columns += [values.next(), values.previous(), values.next(17), values.previous(40), values.next(0)]
        columns += [values.flip(), values[indices], values[a << 33], values[flag], values.next().previous(2)]
    for values in (a + 4, flag, start << 20):
        columns += [values.cumsum(), values.cummax(), values.sort(), values.flip().cummax().flip()]
    columns += [(a << 60).cumsum(), a.sort(), a.sort().cumsum(), a.sum_between(table.index - 3, table.index)]
    columns += [flag.sort() + flag.sort(), flag.sort() - flag]
    return Program([], columns)


def make_selection_program(table):
    packed_runs = table.source
    a = (packed_runs & 15) - 4
    inside = a > 0
    opens = inside & ~inside.previous()
    closes = inside & ~inside.next()
    intervals = opens.select(sparse=True)
    first = intervals.source
    last = closes.rows_as(intervals)
    long_intervals = (last > first).select()
    all_rows = (a > -99).select()
    no_rows = (a > 99).select()
    columns = [first, last, a[first], inside[last + 1], a.sum_between(first, last + 1), (last - first).sort()]
    columns += [intervals.index, first.next(), first.flip(), last.cummax(), last.cumsum(), first[opens.cumsum() - 1]]
    columns += [
        long_intervals.source,
        a[first[long_intervals.source]],
        long_intervals.index.cumsum(),
        long_intervals.full(3),
        first,
    ]
    columns += [all_rows.source, packed_runs[all_rows.source], all_rows.source.flip()]
    columns += [
        no_rows.source,
        no_rows.index.cumsum(),
        no_rows.source.cummax(),
        no_rows.source.sort(),
        no_rows.source[a],
    ]
    columns += [(first + 1)[table.index], (first >= 0)[table.index], (a + 9)[intervals.index]]
    return Program([], columns)


def make_addition_program(table):
    """Return a program in which no sum crosses a masked run, so a back end may split the runs into groups."""
    packed_runs = table.source
    a = packed_runs & 15
    b = packed_runs >> 4 & 15
    scored = a > 0
    sequences = (scored & ~scored.previous()).select(sparse=True)
    stop = (scored & ~scored.next()).rows_as(sequences) + 1
    steps = [add_to_totals(0, a), add_to_totals(1, scored), add_to_totals(1, a == b), add_to_totals(2, 0 - (a << 40))]
    steps += [add_to_totals(3, sequences.full(1)), add_to_totals(4, a.sum_between(sequences.source, stop) > 20)]
    steps += [add_to_totals(5, scored, a), add_to_totals(15, b - 3, a), add_to_totals(25, a, b > 4)]
    steps += [add_to_totals(27, a == 2, where(a == 2, b, (a - 4) << 45)), add_to_totals(37, (a > 99).select().full(1))]
    return Program(steps)


def make_mixed_program(table):
    a = table.source & 15
    return Program([add_to_totals(0, a), add_to_totals(1, a > 0, a)], [a, (a == 2).select().source])


PROGRAMS = {
    make.__name__: make(ColumnTable())
    for make in (
        make_elementwise_program,
        make_cross_row_program,
        make_selection_program,
        make_addition_program,
        make_mixed_program,
    )
}
SLOT_COUNT = 38


def make_random_runs(run_count):
    rng = random.Random(run_count)
    codes = [0 if rng.random() < 0.1 else rng.randint(1, 9) << 4 | rng.randint(1, 9) for _ in range(run_count)]
    starts = itertools.accumulate(rng.choice([1, 5, 1 << 20]) for _ in range(run_count))
    return [
        start << 8 | code * (row < run_count - 1) for row, (start, code) in enumerate(zip(starts, codes, strict=True))
    ]


def check_count(engine, program, packed_runs):
    packed = torch.tensor(packed_runs, dtype=torch.int64)
    totals = torch.full((SLOT_COUNT,), 1000, device=engine.device)
    # Only this program is local to each sequence, and may be split into groups.
    with engine.override_tile_sizes(group=16 if program is PROGRAMS["make_addition_program"] else 1 << 30):
        outputs = load_backend(engine.backend).count(program, packed, totals)
    expected_totals, expected_outputs = count_in_python(program, packed_runs, SLOT_COUNT)
    assert (totals - 1000).tolist() == expected_totals
    for index, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        assert (output.dtype, output.tolist()) == (np.int64, expected), (index, program.outputs[index].op)
    assert packed.tolist() == packed_runs


@pytest.mark.parametrize("name", PROGRAMS)
class TestCount:
    @pytest.mark.parametrize("run_count", [0, 1, 2, 16, 17, 70, 127, 128, 129, 256, 3500])
    def test_tables_of_any_size_match_the_reference(self, engine, name, run_count):
        check_count(engine, PROGRAMS[name], make_random_runs(run_count))

    def test_a_sparse_selection_at_full_capacity(self, engine, name):
        check_count(engine, PROGRAMS[name], [row << 8 | 0x99 * (row % 2 == 0) for row in range(319)])


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("run_count", [0, 1, 70, 1024, 1025, 3500])
def test_numba_compact_code_matches_the_reference(name, run_count, monkeypatch):
    check_compact_code(PROGRAMS[name], make_random_runs(run_count), monkeypatch)


def test_numba_stores_values_at_the_limits_of_each_width(monkeypatch):
    flag = (ColumnTable().source & 15) > 4
    limits = [sign * 2**bits + step for bits in (7, 31) for sign in (1, -1) for step in (-1, 0)]
    columns = [where(flag, limit, 1) for limit in limits]
    program = Program([], [column.next() + column[flag.table.index - 2] * 3 - column for column in columns])
    check_compact_code(program, make_random_runs(1100), monkeypatch)


def make_random_program(rng):
    """Return a program of columns of every width, each computed from earlier ones, over a few tables."""
    limits = [sign * 2**bits + step for bits in (7, 15, 31, 62) for sign in (1, -1) for step in (-1, 0)]
    runs = ColumnTable().source
    columns = [runs, runs & 127, (runs & 255) - 128, runs >> 8, (runs & 15) > 4, runs.table.index]
    binary = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.and_, operator.or_, operator.xor]
    binary += [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, Column.min, Column.max]
    for _ in range(60):
        a, any_column = rng.choices(columns, k=2)
        b, c = rng.choices([column for column in columns if column.table is a.table], k=2)
        constant = rng.choice([rng.randint(-3, 9), rng.choice(limits)])
        flag = c if c.is_flag else c & 1 == 0
        choices = [rng.choice(binary)(a, other) for other in (b, c, constant, constant)]
        choices += [shift(a, rng.choice([b & 7, rng.randrange(64)])) for shift in (operator.lshift, operator.rshift)]
        choices += [where(flag, a, rng.choice([b, constant])), ~flag, a.table.full(constant), a[flag.select().source]]
        choices += [a.next(rng.choice([-1025, -33, -1, -1, 1, 64])), a.flip(), a.sort(), any_column[a]]
        choices += [a.cumsum(), a.max(0).cummax()]
        columns.append(rng.choice(choices))
    a, b = rng.choices(columns, k=2)
    # Only some columns are outputs, so that the others share registers.
    return Program([add_to_totals(0, a), add_to_totals(1, b, b & 31)], rng.sample(columns[6:], 20))


def make_random_case(seed):
    rng = random.Random(seed)
    return make_random_program(rng), make_random_runs(rng.choice([1, 31, 33, 64, 1024, 1057, 2100]))


def test_random_programs_match_the_reference(engine):
    for seed in range(3 if engine.backend == "triton" else 60):  # Triton compiles each
        check_count(engine, *make_random_case(seed))


@pytest.mark.parametrize("rows_fit_32_bits", [True, False])
def test_numba_compact_code_runs_random_programs(rows_fit_32_bits, monkeypatch):
    if not rows_fit_32_bits:
        monkeypatch.setattr("gtbench_torch._ops.count.numba.MAX_RUNS", 0)
    for seed in range(40):
        check_compact_code(*make_random_case(seed), monkeypatch)


def check_compact_code(program, packed_runs, monkeypatch):
    monkeypatch.setattr("gtbench_torch._ops.count.numba._INITIAL_MEMORY_BYTES", 0)
    monkeypatch.setattr(LIMITS, "min_compact_run_count", 0)
    totals = torch.zeros(SLOT_COUNT, dtype=torch.int64)
    outputs = load_backend("numba").count(program, torch.tensor(packed_runs, dtype=torch.int64), totals)
    expected_totals, expected_outputs = count_in_python(program, packed_runs, SLOT_COUNT)
    assert (totals.tolist(), [output.tolist() for output in outputs]) == (expected_totals, list(expected_outputs))


@pytest.mark.parametrize("details", [False, True])
def test_numba_frees_all_that_it_allocates(details):
    from numba.core.runtime import _nrt_python, rtsys

    from gtbench_torch import GeneStructureMetrics, LabelConfig

    metric = GeneStructureMetrics(LabelConfig.preset("annevo"), "all", class_dim=2, details=details, backend="numba")
    scores = torch.eye(5)[torch.arange(600).view(3, 200) // 7 % 5]
    _nrt_python.memsys_enable_stats()
    try:
        metric.update(scores, scores, reverse=True)
        stats = rtsys.get_allocation_stats()
    finally:
        _nrt_python.memsys_disable_stats()
    assert stats.mi_alloc == stats.mi_free > 0
