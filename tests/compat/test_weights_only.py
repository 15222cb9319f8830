"""Public values in a checkpoint load under ``torch.load(weights_only=True)``."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from subjects import CONFIG, PREDS, TARGET

from gtbench_torch import Annotation, Decoder, Hits, LabelConfig, Ratio, Tuning, compare, evaluate, table
from gtbench_torch._public import _VALUE_CLASS_MODULES, restore_value


class CustomDecoder(Decoder):
    pass


def save_and_load(value, **load_options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **{"weights_only": True} | load_options)


def assert_same_state(actual, expected):
    """Compare recursively what `pickle` stores of each object."""
    if isinstance(expected, np.generic | str):
        assert actual == expected or (actual != actual and expected != expected)
        return
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape, actual.flags.writeable) == (expected.dtype, expected.shape, True)
        assert_same_state(actual.tolist(), expected.tolist())
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert_same_state(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for actual_element, expected_element in zip(actual, expected, strict=True):
            assert_same_state(actual_element, expected_element)
    elif type(expected).__module__.startswith("gtbench_torch"):
        assert_same_state(actual.__getstate__(), expected.__getstate__())
    else:
        assert repr(actual) == repr(expected)


@pytest.fixture(scope="module")
def values():
    options = {"metrics": "all", "ids": list("abcdef"), "backend": "torch"}
    report, perfect_report = (evaluate(labels[15:], TARGET[15:], CONFIG, **options) for labels in (PREDS, TARGET))
    annotation = Annotation.from_labels({"chr1": TARGET[15], "chr2": TARGET[16]}, CONFIG)
    decoder = Decoder(LabelConfig.preset("tiberius"), min_intron=30, bias={"CDS": 0.5}, genetic_code=6)
    return {
        "Annotation": annotation,
        "Comparison": compare(report, perfect_report, "perfect_boundary_hit_f1"),
        "Decoder": decoder,
        "Errors": report.errors(),
        "Hits": Hits(np.int64(1), np.int64(2), np.int64(3)),
        "LabelTracks": annotation.tracks(CONFIG),
        "Ratio": Ratio(np.arange(3), np.ones(3)),
        "Report": report,
        "Report with a reference": evaluate(annotation, annotation, backend="torch"),
        "RoleTensor": report.transitions("transition_failures"),
        "Table": table({"model": report, "perfect": perfect_report}),
        "Transcript": annotation.transcripts[0],
        "Tuning": Tuning(decoder, "locus_f1", 0.5, {"min_intron": [20, np.int64(30)], "value": [0.25, 0.5]}),
    }


@pytest.mark.parametrize("name", [*_VALUE_CLASS_MODULES, "Report with a reference"])
def test_a_value_round_trips_with_weights_only(values, name):
    assert_same_state(save_and_load(values[name]), values[name])


def test_arrays_keep_their_dtype_and_shape_under_any_map_location():
    tuples = np.fromiter([("a", "b"), ("c", "d"), (np.arange(2), None), ()], object).reshape(2, 2)
    arrays = [tuples, np.array(["é", "bc"]), np.zeros((0, 3), np.int8), np.array(True), np.eye(3, dtype="f2")[::2].T]
    assert_same_state(save_and_load(Ratio(arrays, 1), map_location="meta"), Ratio(arrays, 1))


def test_other_pickle_protocols_are_not_encoded(values):
    assert b"restore_" not in pickle.dumps(values)
    assert_same_state(copy.deepcopy(values["Decoder"]), values["Decoder"])


def test_a_subclass_keeps_its_type():
    decoder = save_and_load(CustomDecoder(CONFIG, min_intron=7), weights_only=False)
    assert (type(decoder), decoder.settings["min_intron"]) == (CustomDecoder, 7)


def test_only_value_classes_are_restored():
    with pytest.raises(KeyError, match="GenomeWindows"):
        restore_value("GenomeWindows", (), {}, {})
    with pytest.raises(pickle.UnpicklingError):
        save_and_load(np.arange(3))
