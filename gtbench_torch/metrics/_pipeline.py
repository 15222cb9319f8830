"""Add a batch to a state: check, decode, encode, count, add. Metrics, `evaluate` and the commands all use it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._engine.coordinates import Rows, split_runs_by_sequence
from .._engine.error_messages import describe_error_code
from .._engine.flags import convert_reverse_flags, get_unvalidated_gpu_flags, validate_flags_on_gpu
from .._engine.layout import ERROR_CODE_SLOT, StateLayout, layout_from_dict
from .._engine.merge_roles import compute_scored_mask, select_best_role
from .._engine.records import CONFIDENCE, SEQUENCES, Records
from .._engine.rows import RowId, check_length, validate_row_ids
from .._engine.settings import Settings
from .._engine.shapes import MAX_DECODED_CLASSES, Inputs, arrange_inputs, validate_input_devices
from .._errors import check_choice, make_value_error
from .._labels import LabelConfig, Role, get_role_ids, get_strand_configs
from .._matching.reference import Reference
from .._matching.stage import AllIsoforms, DecodedRegions, add_host_counts, get_decoded_sequences, replace_true_track
from .._ops.backends import BACKENDS, Backend, choose_backend, load_backend
from .._ops.count.partitions import count_in_partitions
from .._ops.encode.types import Batch, Codebook
from .._ops.motifs.types import MotifInputs, SpliceTables
from ..decode import Decoder
from ..decode._decoder import decode_batch, select_decoder_dna
from ..decode._dna import convert_dna


class Arguments(NamedTuple):
    """The unvalidated arguments of ``update``."""

    preds: Any
    target: Any
    mask: Any = None
    ids: Any = None
    reverse: Any = None
    dna: Any = None
    #: Whether `preds`, `target` and `mask` already have their final shape and device, as in `evaluate`.
    is_arranged: bool = False


class CheckedBatch(NamedTuple):
    """Arguments of the right shapes and types, on the state's device. Their values have not been read yet."""

    inputs: Inputs
    ids: Sequence[RowId] | None
    reverse: Tensor | None  # uint8 [B]
    bases: Tensor | None  # [B, L]
    #: For ``reverse`` flags that were checked on a GPU: the error code, or 0.
    flag_error_code: Tensor | None


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """The stages for one configuration. It is immutable and holds no counts, so copies of a metric share it.

    A batch with an invalid value, such as an unknown label, adds no counts. With ``defer_errors`` its error code is
    recorded in the state, so that the host does not synchronize with a GPU and no rank raises alone.
    """

    layout: StateLayout
    backend_name: str
    decoder: Decoder | None = None
    #: Only `Stitched` has one.
    reference: Reference | None = None
    #: Whether computing results raises for input that would make them wrong. False where one rank would raise alone.
    validates_input: bool = True
    #: Where `decoder` is tried on kept scores: the metric's own decoder, by which the batches and their DNA were read.
    input_decoder: Decoder | None = None
    #: A subclass of `Epoch` for `Stitched` to count with, in place of `Epoch` itself.
    epoch_class: type | None = None

    def __post_init__(self) -> None:
        check_choice("backend", self.backend_name, BACKENDS)
        if self.backend_name != "auto":
            load_backend(self.backend_name)

    def update(self, state: Tensor, batch: CheckedBatch, defer_errors: bool) -> Records | None:
        """Add a `batch` from `check` to `state`, and return its records if there are details. An error adds nothing."""
        labels, motifs = self.decode(state, batch)
        counts = records = None
        if self.settings.details:
            runs = self.encode(state, labels, defer_errors)
            counts, records = self.count(state, runs, self.locate_rows(batch))
        else:
            # The runs are not needed, so the back end counts directly into the state.
            self._encode_and_count(state, labels, defer_errors)
        self.add(state, counts, motifs, batch.flag_error_code)
        return records

    # 1. Check

    def check_batch(self, state: Tensor, arguments: Arguments, may_synchronize: bool) -> CheckedBatch:
        """Validate shapes, types and devices of `arguments` on the host. Read from a GPU only if `may_synchronize`."""
        preds, target, mask, ids, reverse, dna, is_arranged = arguments
        if is_arranged:
            inputs = Inputs(preds, target, mask)
        else:
            inputs = validate_input_devices(self.arrange_inputs(preds, target, mask), state.device)
        row_count = inputs.target.shape[0]
        flag_error_code = None
        if state.is_cuda and not may_synchronize and (device_flags := get_unvalidated_gpu_flags(reverse)) is not None:
            reverse, flag_error_code = validate_flags_on_gpu(device_flags.to(state.device))
            inputs = inputs.mask_unless(flag_error_code == 0)
        flags = convert_reverse_flags(reverse, row_count, inputs.target.device)
        if ids is not None:
            check_length("ids", ids, row_count)
            ids = validate_row_ids(ids, row_count) if may_synchronize else None  # only records have a use for them
        return CheckedBatch(inputs, ids, flags, self.encode_dna(dna, inputs), flag_error_code)

    def arrange_inputs(self, preds: Any, target: Any, mask: Any, one_row: bool = False) -> Inputs:
        """Return `preds`, `target` and `mask` with the batch axis first, and any class axis last."""
        inputs = arrange_inputs(
            preds, target, mask, self.settings.class_dim, self.layout.codebook.table.shape[2], one_row
        )
        if self.decoder is None:
            return inputs
        if inputs.preds.dim() == 2 and inputs.preds.numel():
            raise make_value_error(
                "{preds} holds labels, but a decoder needs scores, with an axis for the classes; for one "
                "probability per feature, see convert_multilabel_scores"
            )
        if inputs.preds.dim() == 3 and (classes := inputs.preds.shape[2]) > MAX_DECODED_CLASSES:
            raise make_value_error(
                "{preds} has {:,} classes, but a decoder takes up to {}", classes, MAX_DECODED_CLASSES
            )
        return inputs

    def encode_dna(self, dna: Any, inputs: Inputs) -> Tensor | None:
        """Return `dna` as ``[B, L]`` like `inputs`, or None if no decoder reads it."""
        row_count, length = inputs.target.shape[:2]
        if self.decoder is None or not row_count * length or (dna := select_decoder_dna(self.decoder, dna)) is None:
            return None
        return convert_dna(dna, row_count, length, inputs.preds.device)

    # 2. Decode

    def decode(self, state: Tensor, batch: CheckedBatch) -> tuple[Batch, Tensor | None]:
        """Convert the scores of `batch` to labels by the decoder or ``merge_roles``; else `encode` takes their argmax.

        With a decoder, also return two counts from the DNA: the target's introns, and those with a splice motif.
        """
        encoder_input = Batch(*batch.inputs, batch.reverse, self.layout.codebook)
        if encoder_input.preds.dim() == 2 or not encoder_input.target.numel():
            return encoder_input, None
        if self.settings.merge_roles:
            scored = compute_scored_mask(encoder_input.target, encoder_input.mask, encoder_input.ignore_index)
            roles = select_best_role(
                encoder_input.preds, scored, self.layout.codes_by_id, self.settings.merge_roles == "logits"
            )
            return encoder_input._replace(preds=roles), None
        if self.decoder is None:
            return encoder_input, None

        mask, motifs = self.inspect_target(state, batch)
        labels = decode_batch(self.decoder, encoder_input.preds, batch.bases, mask, batch.reverse, self.backend_name)
        return (
            encoder_input._replace(preds=labels[0])
            if len(labels) == 1
            else _combine_strand_labels(encoder_input, labels)
        ), motifs

    def inspect_target(self, state: Tensor, batch: CheckedBatch) -> tuple[Tensor | None, Tensor]:
        """Return the mask of scored positions of `batch` (None for all), and the two motif counts of `decode`."""
        assert self.decoder is not None
        tensors = Batch(*batch.inputs, batch.reverse, self.layout.codebook)
        motifs = state.new_zeros(2)
        splicing = _get_splicing(self.settings.config, self.decoder.settings["splice_motifs"])
        ignore_index = tensors.ignore_index if tensors.target.dim() == 2 else None
        job = MotifInputs(tensors.target, tensors.mask, ignore_index, batch.bases, batch.reverse, splicing)
        return None if batch.bases is None and job.is_fully_scored else self.get_backend(state).motifs(
            job, motifs
        ), motifs

    # 3. Encode

    def encode(self, state: Tensor, labels: Batch, defer_errors: bool) -> np.ndarray:
        """Return the run-length encoding of `labels` on the host. It is empty for a batch with an invalid value."""
        if not labels.target.numel():
            return np.zeros(0, dtype=np.int64)
        runs = self.get_backend(state).encode(labels, state, ERROR_CODE_SLOT).cpu().numpy()
        if not defer_errors and not len(runs):
            _raise_recorded_error(state)
        return runs

    def _encode_and_count(self, state: Tensor, labels: Batch, defer_errors: bool) -> None:
        """Count `labels` directly into `state`. Raise for an invalid value unless `defer_errors`."""
        if labels.target.numel():
            backend = self.get_backend(state)
            is_valid = backend.update(labels, self.layout.program, state, ERROR_CODE_SLOT)
            if not defer_errors and (backend.is_asynchronous or not is_valid):
                _raise_recorded_error(state)

    # 4. Count

    def count(self, state: Tensor, runs: np.ndarray, rows: Rows) -> tuple[Tensor, Records | None]:
        """Return the counts of `runs`, and with details their records. `state` gives only the device and size."""
        layout = self.layout
        if not self.settings.details:
            return self.count_chunks(state, [runs]), None
        records = split_runs_by_sequence(runs, rows)
        sequence_count = len(records.tables[SEQUENCES]["row"])
        counts = state.new_zeros(layout.size + sequence_count * layout.width)
        if sequence_count:
            outputs = iter(self.get_backend(state).count(layout.program, torch.from_numpy(runs), counts))
        else:
            outputs = iter([np.zeros(0, dtype=np.int64)] * len(layout.program.outputs))
        records.tables[SEQUENCES]["counts"] = counts[layout.size :].cpu().numpy().reshape(sequence_count, layout.width)
        for name, columns in layout.lists.items():
            is_selected = next(outputs) != 0
            records.tables[name] = {column: next(outputs)[is_selected] for column in columns}
        return counts[: layout.size], records

    def count_against_reference(
        self,
        state: Tensor,
        runs: np.ndarray,
        rows: Rows,
        isoforms: AllIsoforms | None = None,
        decoded: DecodedRegions | None = None,
    ) -> tuple[Tensor, Records | None]:
        """Count as `count` does, for `rows` without masked runs, against the nearest isoforms of `reference`.

        The levels count any `isoforms`, or else the genes of `runs`. With `decoded`, there are records even without
        details, which hold the table `CONFIDENCE`.
        """
        assert self.reference is not None
        runs, genes, inputs = replace_true_track(self.settings, self.reference, runs, rows, isoforms)
        if decoded is not None:
            confidence = genes.compute_confidences(inputs.predicted.chains, get_decoded_sequences(genes, decoded))
            inputs = inputs._replace(predicted=inputs.predicted._replace(confidence=confidence))
        counts, details = self.count(state, runs, rows)
        if confidence_table := add_host_counts(self.layout, self.reference, inputs, counts, details):
            details = details or Records([], {})
            details.tables[CONFIDENCE] = confidence_table
        return counts, details

    def count_chunks(self, state: Tensor, chunks: Iterable[np.ndarray]) -> Tensor:
        """Return the counts of the runs in `chunks`, without details and in bounded memory."""
        counts = torch.zeros_like(state)
        count_in_partitions(self.get_backend(state).count, self.layout.program, chunks, counts)
        return counts

    # 5. Add

    def add(
        self, state: Tensor, counts: Tensor | None, motifs: Tensor | None = None, error_code: Tensor | None = None
    ) -> None:
        """Add `counts`, `motifs` and `error_code` to `state`. This is the last stage, because it cannot fail."""
        if counts is None and motifs is None and error_code is None:
            return
        with torch.inference_mode():  # the state may be an inference tensor
            if counts is not None:
                state += counts
            if motifs is not None:
                self.layout.counters(state, self.settings.decoding)["motifs"].add_(motifs)
            if error_code is not None:
                state[ERROR_CODE_SLOT] = torch.maximum(state[ERROR_CODE_SLOT], error_code)

    # Helpers for the stages and their callers

    @property
    def settings(self) -> Settings:
        return self.layout.settings

    def get_backend(self, state: Tensor) -> Backend:
        return choose_backend(self.backend_name, "cpu" if state.is_cpu else state.device.type)

    def empty_state(self, device: torch.device | str) -> Tensor:
        return torch.from_numpy(self.layout.make_empty_state()).to(device)

    def locate_rows(self, batch: CheckedBatch) -> Rows:
        """Return the positions of the rows of `batch` on the global axis of its runs."""
        row_count, length = batch.inputs.target.shape[:2]
        flags = None if batch.reverse is None else batch.reverse.cpu().numpy()
        return Rows.from_batch(batch.ids or [None] * row_count, length, self.layout.codebook.strand_count, flags, None)

    def join_records(self, parts: Iterable[Records]) -> Records | None:
        """Return the concatenation of the records in `parts`, or None without details."""
        if not self.settings.details:
            return None
        no_rows = Rows.from_batch([], 0, 1, None, None)
        _, empty = self.count(self.empty_state("cpu"), np.zeros(0, np.int64), no_rows)
        assert empty is not None
        return Records.join([empty, *parts])

    def check_dna(self, state: Tensor) -> None:
        """Raise if the splice motif counts in `state` show that the decoder got the wrong DNA."""
        if (stage := self.settings.decoding) is not None:
            stage.check_dna(self.layout.counters(state, stage))

    def __deepcopy__(self, _memo: object) -> Pipeline:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain dict, which `from_dict` accepts."""
        reference = None if self.reference is None else (self.reference.annotation, self.reference.config)
        fields = {"layout": self.layout.to_dict(), "backend": self.backend_name, "decoder": self.decoder}
        return dict, ({**fields, "reference": reference},)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Pipeline:
        reference = None if fields["reference"] is None else Reference(*fields["reference"])
        return cls(layout_from_dict(*fields["layout"].values()), fields["backend"], fields["decoder"], reference)


def _raise_recorded_error(state: Tensor) -> None:
    """If `state` holds an error code, clear it and raise its `ValueError`."""
    if error_code := int(state[ERROR_CODE_SLOT]):
        with torch.inference_mode():  # the state may be an inference tensor
            state[ERROR_CODE_SLOT] = 0
        raise ValueError(describe_error_code(error_code))


@functools.cache  # metrics share it, and so its tables on the device and its first-use check
def _get_splicing(config: LabelConfig, motifs: tuple[str, ...]) -> SpliceTables:
    """Return the intronic label ids of each strand of `config`, with the splice `motifs`."""
    intronic = Role.INTRON, Role.SPLICE_DONOR, Role.SPLICE_ACCEPTOR
    ids = [
        [label for role in intronic for label in get_role_ids(strand, role)] for strand in get_strand_configs(config)
    ]
    return SpliceTables(ids, motifs)


def _combine_strand_labels(batch: Batch, labels: Tensor) -> Batch:
    """Return `batch` with one id for each pair of `labels` ``[2, B, L]``, as the strands' genes may overlap."""
    class_count = min(batch.codebook.table.shape[2], MAX_DECODED_CLASSES)
    minimum = torch.minimum(labels[0], labels[1])
    pairs = torch.where(minimum < 0, minimum, torch.add(labels[0], labels[1], alpha=class_count))  # keeps error codes
    return batch._replace(preds=pairs, codebook=_get_pair_codebook(batch.codebook, class_count))


_get_pair_codebook = functools.cache(Codebook.make_paired_codebook)
