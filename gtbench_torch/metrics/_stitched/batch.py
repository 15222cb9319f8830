"""The stages of `Stitched.update`: validate a batch, encode its labels, and quantize its scores.

With a decoder on a GPU, the host waits once: for one copy that holds the target's runs and the rows' coordinates.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._consistency.sampling import SamplingSchedule
from ..._engine.coordinates import Rows, split_runs_by_sequence
from ..._engine.flags import convert_reverse_flags
from ..._engine.layout import ERROR_CODE_SLOT, SEQUENCES_SLOT
from ..._engine.records import RUNS, SEQUENCES
from ..._engine.rows import RowId, to_row_values, validate_row_ids
from ..._engine.shapes import arrange_scores
from ..._errors import validate_integer
from ..._labels import Role, get_role_ids
from ..._ops.encode.types import Batch, BoundedRuns
from ...decode._dna import convert_dna, infer_row_lengths
from ...decode._genetic_codes import lookup_stop_codons
from .._pipeline import Arguments, CheckedBatch, Pipeline
from .._site_samples import sample_batch
from .quantization import quantize_windows
from .records import Record, SiteSamples, Truth, WindowRuns, Windows, WindowSegments, enumerate_ids
from .reference_bases import sample_batch_bases
from .score_buffer import ScoreBuffer
from .validation import raise_for_invalid_scores

#: Runs hold a position in 55 bits, and no chromosome comes near.
MAX_START = 2**40
#: The copy to the host holds a target's run in this many positions. With more runs, the host waits again.
_POSITIONS_PER_RUN = 96
_ROW_ARGUMENTS = "ids", "starts", "reverse", "flipped", "n_windows", "window_index", "window_group", "genetic_code"


class WindowArguments(NamedTuple):
    """The arguments of `Stitched.update`, in their order."""

    preds: Any
    target: Any
    ids: Any
    starts: Any
    mask: Any
    reverse: Any
    dna: Any
    flipped: Any
    n_windows: Any
    window_index: Any
    window_group: Any
    genetic_code: Any


def read_batch(
    pipeline: Pipeline,
    state: Tensor,
    arguments: WindowArguments,
    buffer: ScoreBuffer,
    schedule: SamplingSchedule,
    keeps_scores: bool,
    defers_errors: bool,
) -> list[Record]:
    """Return the records of a batch, and add its counters to `state`. With `defers_errors`, bad values do not raise."""
    batch = _validate_tensors(pipeline, state, arguments)
    row_count, length = batch.inputs.target.shape[:2]
    is_decoded = pipeline.decoder is not None and row_count * length > 0
    if is_decoded:
        runs, arguments = _encode_target(pipeline, state, batch, arguments, defers_errors)
    else:
        runs = pipeline.encode(state, pipeline.decode(state, batch)[0], defers_errors)
    ids, windows, is_reverse = _describe_windows(pipeline, batch, arguments, is_decoded, keeps_scores)
    if not len(runs) and row_count * length:  # the error is in the state
        return []

    rows = Rows.from_batch(
        [None] * row_count, length, pipeline.layout.codebook.strand_count, windows.is_minus, windows.start
    )
    located = split_runs_by_sequence(runs, rows).tables
    segments = WindowSegments(*(located[SEQUENCES][name] for name in ("row", "start", "end", "reverse", RUNS)))
    window_runs = WindowRuns(ids, windows, segments, located[RUNS]["packed"])
    records: list[Record] = [window_runs]
    motif_counts = None
    if pipeline.decoder is not None and len(segments.window):
        window_runs, scores = quantize_windows(pipeline, batch, window_runs, is_reverse)
        if not defers_errors:
            raise_for_invalid_scores([window_runs])
        records = [window_runs, buffer.store(scores)]
        if schedule.is_due(windows.is_minus.tolist(), row_count * length):
            samples = sample_batch(pipeline.decoder, batch, has_target=arguments.target is not None)
            records.append(SiteSamples(ids, windows.sequence, windows.is_minus, samples))
        if pipeline.reference is None and arguments.target is not None:
            _, motif_counts = pipeline.inspect_target(state, batch)
    elif pipeline.reference is not None and arguments.dna is not None and len(segments.window):
        bases = convert_dna(arguments.dna, row_count, length, batch.inputs.preds.device)
        records += sample_batch_bases(pipeline.reference, window_runs, is_reverse, bases)

    pipeline.add(state, None, motif_counts)
    with torch.inference_mode():  # the state may be an inference tensor
        state[SEQUENCES_SLOT].add_(row_count)
    return records


def _validate_tensors(pipeline: Pipeline, state: Tensor, arguments: WindowArguments) -> CheckedBatch:
    """Validate shapes, types and devices. A target that was left out is one background label, broadcast."""
    preds = arguments.preds
    target = arguments.target
    mask = arguments.mask
    if target is None:
        if not isinstance(preds, Tensor):
            raise ValueError(f"preds must be a tensor, not {type(preds).__name__}")
        shape = preds.shape
        if preds.dim() == 3:
            channel_count = pipeline.layout.codebook.table.shape[2]
            class_dim = pipeline.settings.class_dim
            lengths = tuple(mask.shape[-1:]) if isinstance(mask, Tensor) else infer_row_lengths(arguments.dna)
            shape = arrange_scores(preds, None, lengths, class_dim, channel_count)[0].shape[:2]
        target = _broadcast_background(pipeline, shape, preds.device)
    return pipeline.check_batch(
        state, Arguments(preds, target, mask, None, arguments.reverse, arguments.dna), may_synchronize=True
    )


def _broadcast_background(pipeline: Pipeline, shape: torch.Size, device: torch.device) -> Tensor:
    label = get_role_ids(pipeline.settings.config, Role.NONCODING)[0]
    if device.type == "cpu" and shape:  # Numba reads dense rows
        return torch.from_numpy(np.full(shape[-1], label, np.uint8 if label < 256 else np.int64)).expand(shape)
    return _get_label(label, device).expand(shape)


@functools.cache
def _get_label(label: int, device: torch.device) -> Tensor:
    return torch.tensor(label, dtype=torch.uint8 if label < 256 else torch.int64, device=device)


def _encode_target(
    pipeline: Pipeline, state: Tensor, batch: CheckedBatch, arguments: WindowArguments, defers_errors: bool
) -> tuple[np.ndarray, WindowArguments]:
    """Return the runs of the target and the mask, and `arguments` with each row's integers on the host."""
    _, target, mask = batch.inputs
    row_count, length = target.shape[:2]
    background = _broadcast_background(pipeline, target.shape[:2], target.device)
    labels = Batch(background, target, mask, batch.reverse, pipeline.layout.codebook)
    backend = pipeline.get_backend(state)
    if not backend.is_asynchronous:
        return pipeline.encode(state, labels, defers_errors), arguments

    run_count_per_row = 4 + (0 if arguments.target is None else length // _POSITIONS_PER_RUN)
    bounded = backend.encode(
        labels, state, ERROR_CODE_SLOT, row_count * labels.codebook.strand_count * run_count_per_row
    )
    if not isinstance(bounded, BoundedRuns):  # the back end has just failed, and ``torch`` has taken over
        return bounded.cpu().numpy(), arguments
    on_device = {
        name: value
        for name in _ROW_ARGUMENTS
        if isinstance(value := getattr(arguments, name), Tensor)
        and value.dtype in (torch.int64, torch.int32, torch.bool)
        and value.shape == (row_count,)
        and value.device == state.device
    }
    values = torch.cat([*on_device.values(), bounded.buffer]).cpu().numpy()
    columns = values[: len(on_device) * row_count].reshape(-1, row_count)
    buffer = values[len(on_device) * row_count :]
    arguments = arguments._replace(**dict(zip(on_device, columns.copy(), strict=True)))
    if not buffer[0]:
        return pipeline.encode(state, labels, defers_errors), arguments
    return bounded.remove_padding(buffer[1 : 1 + max(buffer[0], 0)]), arguments


def _describe_windows(
    pipeline: Pipeline, batch: CheckedBatch, arguments: WindowArguments, is_decoded: bool, keeps_scores: bool
) -> tuple[list[RowId], Windows, np.ndarray]:
    """Return the batch's distinct ids, its windows, and which rows have ``reverse``."""
    row_count, length = batch.inputs.target.shape[:2]
    if arguments.ids is None:
        raise ValueError("Stitched needs ids: the name of each row's sequence, or one name for all rows")
    is_one_id = isinstance(arguments.ids, str | int | np.integer)
    names = (
        validate_row_ids([arguments.ids], 1) * row_count if is_one_id else validate_row_ids(arguments.ids, row_count)
    )
    sequence_indices = enumerate_ids([names])

    is_flipped = _read_flags("flipped", arguments.flipped, row_count)
    is_reverse = _read_flags("reverse", arguments.reverse, row_count)
    if (is_flipped & is_reverse).any():
        raise ValueError("a row is both flipped and reverse; a flipped row already reads in its own direction")
    # A flipped row is read as it stands, and lies where its reverse complement would with ``reverse``.
    starts = _read_integers("starts", arguments.starts, row_count) - is_flipped * (length - 1)

    def read_optional(name: str, default: int) -> np.ndarray:
        if (value := getattr(arguments, name)) is None:
            return np.full(row_count, default)
        return _read_integers(name, [value] * row_count if isinstance(value, int) else value, row_count)

    counts = np.maximum(read_optional("n_windows", 0), 0)
    groups = read_optional("window_group", 0)
    indices = read_optional("window_index", -1)
    if (
        arguments.window_index is not None
        and (is_invalid := (counts > 0) & ((indices < 0) | (indices >= counts))).any()
    ):
        row = is_invalid.argmax()
        raise ValueError(
            f"window_index holds {indices[row]}, but must be from 0 to below n_windows, {counts[row]}; if you changed "
            "n_windows, leave window_index out"
        )

    genetic_codes = read_optional("genetic_code", 0)
    for code in set(genetic_codes.tolist()) if arguments.genetic_code is not None else ():
        lookup_stop_codons(code)  # which raises for an unknown one

    truth = Truth.TARGET if arguments.target is not None else Truth.REFERENCE if pipeline.reference else Truth.NONE
    windows = Windows(
        sequence=np.array([sequence_indices[name] for name in names], dtype=np.int64),
        is_minus=is_flipped | is_reverse,
        start=starts,
        end=starts + length,
        has_strand=np.full(row_count, int(arguments.flipped is not None or arguments.reverse is not None)),
        truth=np.full(row_count, int(truth)),
        window_count=counts,
        window_index=indices,
        group=groups,
        class_count=np.full(row_count, batch.inputs.preds.shape[2] if is_decoded else 0),
        keeps_scores=np.full(row_count, int(keeps_scores)),
        genetic_code=genetic_codes,
    )
    return list(sequence_indices), windows, is_reverse


def _read_flags(name: str, value: Any, row_count: int) -> np.ndarray:
    flags = convert_reverse_flags(value, row_count, torch.device("cpu"), name)
    return np.zeros(row_count, dtype=np.int64) if flags is None else flags.numpy().astype(np.int64)


def _read_integers(name: str, value: Any, row_count: int) -> np.ndarray:
    """Return the argument `name` as `row_count` int64 values. Raise for non-integers and beyond `MAX_START`."""
    integers = to_row_values(name, value, row_count)
    if set(map(type, integers)) != {int}:
        integers = [validate_integer(f"each of {name}", entry) for entry in integers]
    if integers and max(max(integers), -min(integers)) > MAX_START:
        raise ValueError(f"{name} holds {max(integers, key=abs):,}, but the limit is {MAX_START:,}")
    return np.array(integers, dtype=np.int64)
