"""Every exported metric class, ready to be built and fed in the same way. A new export joins by itself."""

import inspect

import numpy as np
import torch
from torchmetrics import Metric

import gtbench_torch
from gtbench_torch import LabelConfig

CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2, evaluation_scope="cds")
NAMES = [
    name
    for name in gtbench_torch.__all__
    if inspect.isclass(member := getattr(gtbench_torch, name)) and issubclass(member, Metric)
]


def build_subject(name, config=CONFIG, **options):
    if name == "Stitched":
        return gtbench_torch.Stitched(build_subject("GeneStructureMetrics", config, **options))
    if name == "GeneStructureMetrics":
        options = {"metrics": "all", **options}
    return getattr(gtbench_torch, name)(config, **options)


def make_update_arguments(name, preds, target, ids):
    """Return the keyword arguments of ``update`` for the metric `name`."""
    ids = list(ids)
    return {"preds": preds, "target": target, "ids": ids, **({"starts": [0] * len(ids)} if name == "Stitched" else {})}


def _generate_rows(count):
    random = np.random.default_rng(5)
    genes = np.array([0, 1, 2, 1, 2, 1, 0, 1, 0])
    target = np.array([np.resize(genes.repeat(3 * random.integers(1, 4, size=9)), 60) for _ in range(count)])
    wrong = random.random(target.shape) < np.linspace(0, 0.1, count)[:, None]
    return torch.from_numpy(np.where(wrong, random.integers(3, size=target.shape), target)), torch.from_numpy(target)


PREDS, TARGET = _generate_rows(21)


def make_subject_batch(name, first=0, stop=21):
    return make_update_arguments(name, PREDS[first:stop], TARGET[first:stop], range(21)[first:stop])


def make_updated_subject(name, first=0, stop=21, **options):
    metric = build_subject(name, **options)
    metric.update(**make_subject_batch(name, first, stop))
    return metric


def to_floats(results):
    return {key: float(value) for key, value in results.items()}


def find_discriminating_key(name):
    """Return a result key of the metric `name` whose value differs between the first seven rows and all rows."""
    first = to_floats(make_updated_subject(name, 0, 7).compute())
    full_results = to_floats(make_updated_subject(name).compute())
    return next(
        key
        for key in full_results
        if first[key] != full_results[key] and build_subject(name, key=key).higher_is_better is not None
    )
