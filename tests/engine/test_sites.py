"""The family SITES, and ``stop_codon="either"``. Reads shared/expected/sites.json and shared/data/bend_genes."""

import inspect
import itertools
import random

import oracle
import pytest
import torch
from generated import IGNORE_INDEX, LABEL_CONFIGS, generate_label_rows
from genome_cases import BEND, SITE_FAMILIES, load_bend_rows, load_genome_cases
from helpers import assert_contains
from subjects import CONFIG, NAMES, PREDS, TARGET

import gtbench_torch
from gtbench_torch import Decoder, LabelConfig, Sites, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*malformed")


def test_expected_values(shared, engine):
    all_cases = load_genome_cases(shared, "sites")
    assert len(all_cases) == 6 and all_cases[-1]["stop_codon"] == "either"
    for case in all_cases[-1:] if engine.simulated else all_cases:
        preds = load_bend_rows(shared, case["method"])
        target = load_bend_rows(shared, "ground_truth")
        options = {"stop_codon": case["stop_codon"], "backend": engine.backend, "device": engine.device}
        assert_contains(evaluate(preds, target, BEND, metrics=SITE_FAMILIES, **options).to_dict(), case["expected"])


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_either_on_every_short_pair_of_tracks(backend):
    """All ways to go on for four positions after a shared exon, and at the row's end."""
    labels = LABEL_CONFIGS["plain"]
    tails = [[1, *tail] for tail in itertools.product(range(3), repeat=4)]
    preds, target = zip(*itertools.product(tails, tails), strict=True)
    options = {"metrics": ["SITES", "NUCLEOTIDE_CLASSIFICATION"], "stop_codon": "either"}
    report = evaluate(torch.tensor(preds), torch.tensor(target), LabelConfig(**labels), backend=backend, **options)
    assert_contains(report.to_dict(), oracle.evaluate(preds, target, labels, **options))


@pytest.mark.parametrize("name", LABEL_CONFIGS)
def test_either_stop_codon_applies_to_every_family(name):
    labels = LABEL_CONFIGS[name]
    rng = random.Random(name)
    scheme = oracle.Scheme(labels)
    in_scope = [label for label, role in scheme.role_of.items() if role in scheme.scope]
    rows = generate_label_rows(3, labels, 80, 50)
    for tracks in zip(rows.preds, rows.target, strict=True):  # lengthen exons of either track by about a codon
        track = rng.choice(tracks)
        for end in [i for i in range(1, 46) if track[i - 1] in in_scope and track[i] not in in_scope]:
            for i in range(end, end + rng.choice([0, 2, 3, 3, 3, 4])):
                track[i] = rng.choice(in_scope) if track[i] in scheme.role_of else track[i]
    options = {"mask": rows.mask, "ignore_index": IGNORE_INDEX, "infer_introns": name in ("plain", "utr, cds scope")}
    expected = oracle.evaluate(*rows[:2], labels, stop_codon="either", **options)
    assert expected["SITES"]["end"] != oracle.evaluate(*rows[:2], labels, ["SITES"], **options)["SITES"]["end"]
    for backend, reverse in (("torch", False), ("numba", True)):
        preds, target, options["mask"] = (torch.tensor(track).flip([1] * reverse) for track in rows)
        metric_options = {"metrics": "all", "stop_codon": "either", "backend": backend, "reverse": reverse}
        assert_contains(evaluate(preds, target, LabelConfig(**labels), **metric_options, **options).to_dict(), expected)


def test_invalid_stop_codon_option_raises():
    with pytest.raises(ValueError, match="stop_codon.*'exact'.*'either'"):
        Sites(CONFIG, stop_codon="both")


@pytest.mark.parametrize("name", [*(name for name in NAMES if name != "Stitched"), "evaluate"])
def test_every_option_is_passed_on(name):
    """Each is set to other than its default, and then looked for in what the metric was made of."""
    function = getattr(gtbench_torch, name)
    parameters = inspect.signature(function).parameters
    engine_options = {"ignore_index": -7, "class_dim": 2, "infer_introns": True, "stop_codon": "either"}
    engine_options |= {"details": not parameters["details"].default, "merge_roles": "logits"}
    family_options = {"intron_chain": False, "unit": "gene", "truncated": "score", "terminal_tolerance": 2}
    family_options = {option: value for option, value in family_options.items() if option in parameters}
    other_options = {"prefix": "x_", "backend": "torch", "zero_division": 0.5, "sync_on_compute": False}
    if name == "evaluate":
        scores = torch.nn.functional.one_hot(PREDS).float()
        report = evaluate(scores, TARGET, CONFIG, **engine_options, **family_options, zero_division=0.5)
        settings = report.layout.settings
        assert report.zero_division == 0.5
        assert evaluate(scores, TARGET, CONFIG, decoder=Decoder(CONFIG, use_dna=False), backend="torch").decoder
    else:
        known = {*engine_options, *family_options, *other_options, "label_config", "metrics", "key", "decoder", "sync"}
        assert parameters.keys() <= known
        key = next(iter(function(CONFIG).compute()))
        metric = function(CONFIG, key=key, **engine_options, **family_options, **other_options)
        pipeline = metric._pipeline
        options = metric._options
        settings = pipeline.settings
        assert [options.prefix, pipeline.backend_name, options.zero_division, metric.sync_on_compute] == [
            *other_options.values()
        ]
        assert (options.key, options.truncated) == (key, family_options.get("truncated", "skip"))
        assert function(CONFIG, decoder=Decoder(CONFIG)).report().decoder
    assert {option: getattr(settings, option) for option in engine_options} == engine_options
    for option, value in family_options.items():
        assert {getattr(family, option) for family in settings.families if hasattr(family, option)} == {value}
