"""States of version 1 whose reference has pseudogenes and trans-spliced transcripts, which are now read differently.

Running this file under commit b3eaaee wrote ``stored/1/pseudogenes.gz``. Under commit 8c47423, it then loaded those
states and wrote the metrics' pickles to ``stored/2/pseudogenes.gz``. Neither is ever written again.
"""

import functools
import gzip
import os
import pickle
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from helpers import assert_contains

from gtbench_torch import GeneMatch, LabelConfig, Stitched, read_annotation

STATES_FILE = Path(__file__).parents[1] / "stored/1/pseudogenes.gz"
PICKLES_FILE = Path(__file__).parents[1] / "stored/2/pseudogenes.gz"
GFF_FILE = Path("genes.gff3")
CONFIG = LabelConfig(background_label=0, cds_label=1, intron_label=2)
#: The gene, the CDS and further attributes, by transcript.
TRANSCRIPTS = {
    "a1": ("a", [(10, 40), (60, 90)], "pseudo=true"),
    "a2": ("a", [(10, 40)], ""),
    "b1": ("b", [(110, 140), (160, 190)], "exception=trans-splicing"),
    "b2": ("b", [(110, 140)], ""),
    "c1": ("c", [(210, 219)], "pseudo=true"),
    "d1": ("d", [(310, 340), (360, 390)], ""),
    "d2": ("d", [(310, 319)], ""),
}
TRANSFORMS = {
    "unchanged": lambda genes: genes,
    "renamed": lambda genes: genes.renamed({"chr1": "1"}),
    "longest": lambda genes: genes.longest_isoforms(),
    "coding": lambda genes: genes.filter(lambda transcript: transcript.cds),
    "by id": lambda genes: genes.filter(lambda transcript: transcript.id not in ("a1", "d2")),
    "by length": lambda genes: genes.filter(lambda transcript: sum(end - start for start, end in transcript.cds) > 20),
    "coding and longest": lambda genes: genes.filter(lambda transcript: transcript.cds).longest_isoforms(),
}

pytestmark = pytest.mark.filterwarnings("ignore:.*trans-spliced$", "error:.*state has version 1")


def write_gff():
    lines = []
    for name, (gene, cds, attributes) in TRANSCRIPTS.items():
        rows = [("mRNA", cds[0][0], cds[-1][1], f"ID={name};Parent={gene};{attributes}")]
        rows += [("CDS", start, end, f"Parent={name}") for start, end in cds]
        lines += [f"chr1\t.\t{kind}\t{start + 1}\t{end}\t.\t+\t0\t{tags}\n" for kind, start, end, tags in rows]
    GFF_FILE.write_text("".join(lines))


def create_metric(case):
    metric = Stitched(GeneMatch(CONFIG, details=True), TRANSFORMS[case](read_annotation(GFF_FILE)))
    metric.persistent(True)
    return metric


def update_metric(metric, case):
    labels = torch.zeros(1, 400, dtype=torch.int64)
    for _, cds, _ in map(TRANSCRIPTS.get, ("a1", "b1", "d1")):
        labels[0, cds[0][0] : cds[-1][1]] = 1
        labels[0, cds[0][1] : cds[1][0]] = 2
    metric.update(labels, labels, ids="1" if case == "renamed" else "chr1", starts=[0], flipped=False)
    return metric


def get_scalars(metric):
    return {key: float(value) for key, value in metric.compute().items()}


@functools.cache
def read_stored(path):
    return pickle.loads(gzip.decompress(path.read_bytes()))


def load_metric(case):
    metric = create_metric(case)
    metric.load_state_dict(dict(read_stored(STATES_FILE)[case]["state"]))
    return metric


@pytest.fixture(autouse=True)
def gff_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gff()


@pytest.mark.parametrize("case", TRANSFORMS)
def test_a_state_gives_its_stored_results_until_reset(case):
    expected = read_stored(STATES_FILE)[case]["scalars"]
    metric = load_metric(case)
    merged = create_metric(case)
    merged.merge_state(dict(read_stored(STATES_FILE)[case]["state"]))
    current = get_scalars(update_metric(create_metric(case), case))
    GFF_FILE.unlink()  # copies and pickles do not need it
    for restored in (metric, merged, metric.clone(), pickle.loads(pickle.dumps(metric))):
        assert_contains(get_scalars(restored), expected)
    metric.reset()
    assert_contains(get_scalars(update_metric(metric, case)), current)
    assert current["locus_f1"] != expected["locus_f1"] or current["exon_f1"] != expected["exon_f1"]


@pytest.mark.parametrize("case", TRANSFORMS)
def test_a_pickle_of_a_loaded_state_loads_without_the_annotation_file(case):
    GFF_FILE.unlink()
    metric = pickle.loads(read_stored(PICKLES_FILE)[case])
    for restored in (metric, pickle.loads(pickle.dumps(metric))):
        assert_contains(get_scalars(restored), read_stored(STATES_FILE)[case]["scalars"])


@pytest.mark.parametrize("case", ["unchanged", "renamed", "longest"])
def test_a_state_that_was_saved_again_gives_its_stored_results(case):
    metric = create_metric(case)
    metric.load_state_dict(load_metric(case).state_dict())
    assert_contains(get_scalars(metric), read_stored(STATES_FILE)[case]["scalars"])


def test_a_state_that_was_saved_again_warns_if_a_filter_makes_its_reference_uncertain():
    state = load_metric("by length").state_dict()
    with pytest.warns(UserWarning, match="its levels may differ from the stored ones"):
        create_metric("by length").load_state_dict(state)


def test_a_state_that_only_another_rank_has_loaded_gives_its_stored_results():
    (name, counts), _ = load_metric("unchanged").metric_state.items()
    metric = update_metric(create_metric("unchanged"), "unchanged")
    setattr(metric, name, counts)  # as a sync does
    assert_contains(get_scalars(metric), read_stored(STATES_FILE)["unchanged"]["scalars"])


def write_fixtures():
    if STATES_FILE.exists():
        path = PICKLES_FILE
        contents = {case: pickle.dumps(load_metric(case)) for case in TRANSFORMS}
    else:
        path = STATES_FILE
        metrics = {case: update_metric(create_metric(case), case) for case in TRANSFORMS}
        contents = {
            case: {"state": metric.state_dict(), "scalars": get_scalars(metric)} for case, metric in metrics.items()
        }
    path.write_bytes(gzip.compress(pickle.dumps(contents), mtime=0))


if __name__ == "__main__" and not PICKLES_FILE.exists():
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        os.chdir(directory)
        write_gff()
        write_fixtures()
