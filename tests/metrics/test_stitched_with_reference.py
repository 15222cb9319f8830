"""`Stitched` against a reference, with flipped rows, and the genes that it predicts.

Reads shared/expected/reference.json, shared/data/genomes/fly_2L and shared/annotation_faults/locus_precision*.gtf.
"""

import itertools
import pickle
import random
import warnings
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from generated import LABEL_CONFIGS, perturb_track
from genome_cases import FLY, check_reference_case, load_genome_cases
from helpers import assert_contains
from oracle import levels, nearest
from oracle.gene_match import find_genes
from oracle.sites import align_stop_codons
from oracle.tracks import Scheme, fill_introns, find_runs
from torch.nn.functional import one_hot

from gtbench_torch import (
    Annotation,
    Decoder,
    GeneMatch,
    GeneStructureMetrics,
    LabelConfig,
    Report,
    Sites,
    Stitched,
    compare,
    compare_annotations,
    simulate,
    write_html,
)
from gtbench_torch._limits import LIMITS
from gtbench_torch._matching import reference as reference_module
from gtbench_torch._report.tracks import get_sequence_runs
from gtbench_torch.data import Transcript
from gtbench_torch.lightning import GeneStructureCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*malformed")

LENGTH = 120
PLUS = {"background_label": 0, "cds_label": 1, "intron_label": 2, "evaluation_scope": "cds"}
MINUS = {**PLUS, "cds_label": 3, "intron_label": 4}


def make_random_annotation(rng, names="ab"):
    """Return genes with UTRs. Isoforms share some of their boundaries, and some have no CDS."""
    transcripts = {name: [] for name in names}
    for name, strand, left in itertools.product(names, "+-", range(0, LENGTH - 20, 25)):
        ends = sorted(rng.sample(range(left, min(left + 32, LENGTH) + 1), 8))
        for isoform in range(rng.randint(not left, 3)):
            sites = sorted(rng.sample(ends, rng.choice([2, 4, 4, 6])))
            exons = tuple(zip(sites[::2], sites[1::2], strict=True))
            low = sites[0] + rng.choice([0, 0, 1, 3])
            high = sites[-1] - rng.choice([0, 0, 1, 3])
            cds = tuple((max(a, low), min(b, high)) for a, b in exons if max(a, low) < min(b, high))
            gene = f"{name}{strand}{left}"
            cds = cds if rng.random() < 0.9 else ()
            transcripts[name].append(Transcript(gene, strand, exons, cds, f"{gene}.{isoform}", name))
    return Annotation.from_transcripts("made", itertools.chain(*transcripts.values()), names)


@pytest.fixture(scope="module")
def annotation():
    return make_random_annotation(random.Random(0), "abcd")


def make_batch(annotation, names="abcd"):
    """Return a batch that predicts the longest isoforms of `annotation`, with a row for each of `names` and strand."""
    tracks = annotation.tracks(FLY)
    rows = [(tracks.labels(n, 0, LENGTH, "+"), tracks.labels(n, 0, LENGTH, "-").flip(0)) for n in names]
    coordinates = {"ids": [name for name in names for _ in "+-"], "starts": [0, LENGTH - 1] * len(names)}
    return {"preds": torch.stack([*itertools.chain(*rows)]), **coordinates, "flipped": [False, True] * len(names)}


def make_updated_metric(annotation, batch=None, metric_class=GeneMatch, **options):
    metric = Stitched(metric_class(FLY, **options), reference=annotation)
    metric.update(**(batch or make_batch(annotation)))
    return metric


def test_expected_values(shared, engine):
    all_cases = load_genome_cases(shared, "reference")
    assert len(all_cases) == 3
    for case in all_cases[1:2] if engine.simulated else all_cases:
        check_reference_case(shared, case, engine.backend, engine.device)


def compute_true_roles(transcripts, labels, roles_by_start, tolerance):
    """Return the true roles of one strand. `roles_by_start` has the predicted roles of each scored interval."""
    scheme = Scheme(labels)
    config = LabelConfig(**labels)
    schemes = scheme, Scheme(labels | {"evaluation_scope": "transcript_exon"})
    predicted = [
        [
            tuple((a + offset, b + offset) for a, b in chain)
            for offset, roles in roles_by_start.items()
            for chain in find_genes(roles, role_scheme)[0].values()
        ]
        for role_scheme in schemes
    ]
    has_utrs = config.exon_label is not None or config.five_prime_utr_label is not None

    def get_exons(transcript):
        return transcript.exons if has_utrs else transcript.cds

    def get_sections(transcript):
        return transcript.cds if scheme.scope == {"CDS"} else get_exons(transcript)

    roles = ["NONCODING"] * LENGTH
    scored = [(offset, offset + len(interval_roles)) for offset, interval_roles in roles_by_start.items()]
    for transcript, (low, high) in nearest.select_true_transcripts(
        transcripts, get_sections, get_exons, *predicted, scored, tolerance
    ):
        single_transcript_tracks = Annotation.from_transcripts("", [transcript]).tracks(config)
        ids = single_transcript_tracks.labels(transcript.sequence, 0, LENGTH, transcript.strand).tolist()
        exonic = [x for start, end in get_exons(transcript) for x in range(max(start, low), min(end, high))]
        roles[exonic[0] : exonic[-1] + 1] = [scheme.role_of[label] for label in ids[exonic[0] : exonic[-1] + 1]]
    return roles


@pytest.mark.parametrize("seed", range(60))
def test_levels_and_predictions_match_naive_implementation(seed):
    rng = random.Random(seed)
    LIMITS.stitching_batch_run_count = rng.choice([1, 60, 10_000])
    labels = [LABEL_CONFIGS["utr"], LABEL_CONFIGS["utr, cds scope"], LABEL_CONFIGS["plain"], PLUS][seed % 4]
    is_joint = labels is PLUS
    scheme = Scheme(labels)
    labels_with_scope = {"evaluation_scope": "transcript_exon"} | labels
    config = LabelConfig(**labels_with_scope, reverse_strand=LabelConfig(**MINUS) if is_joint else None)
    options = {"truncated": "score" if seed % 3 == 0 else "skip", "details": seed % 5 < 3}
    options |= {"stop_codon": "either" if seed >= 36 else "exact", "infer_introns": seed >= 52}
    annotation = make_random_annotation(rng)
    if seed % 7 == 6:  # as UCSC writes isoforms
        annotation = Annotation.from_transcripts("made", [t._replace(gene_id=t.id) for t in annotation.transcripts])
    metric = Stitched(GeneMatch(config, backend=rng.choice(["torch", "numba"]), **options), reference=annotation)
    true_tracks, other_tracks = (a.tracks(config) for a in (annotation, annotation.filter(lambda t: t.id[-1] == "0")))

    windows = []
    expected = {}
    predicted = set()
    truth = {}
    for name, side in itertools.product("abc", [None] if is_joint else "+-"):
        target, preds = (t.labels(name, 0, LENGTH, side, missing_ok=True).tolist() for t in (true_tracks, other_tracks))
        for _ in range(3):
            preds = perturb_track(rng, list(range(5) if is_joint else scheme.role_of), preds)
            preds = [labels["background_label"] if label == "NONCODING" else label for label in preds]
        masked_positions = {
            x
            for run_start in rng.sample(range(LENGTH), rng.randint(0, 3))
            for x in range(run_start, run_start + rng.choice([1, 9]))
        }
        mask = [x not in masked_positions for x in range(LENGTH)]
        for start in range(0, LENGTH - 20, 20):
            flipped = side == "-" and rng.random() < 0.5
            rows = (torch.tensor(track[start : start + 40]).flip([0] * flipped) for track in (preds, target, mask))
            window = dict(zip(("preds", "target", "mask"), rows, strict=True))
            window |= {"ids": name, "starts": start + 39 * flipped, "flipped": flipped}
            windows.append(window | {"reverse": side == "-" and not flipped} | rng.choice([{}, {"target": None}]))
        for strand, (scored, start, end) in itertools.product(side or "+-", find_runs(mask)):
            if not scored:
                continue
            role_of = Scheme(MINUS).role_of if is_joint and strand == "-" else scheme.role_of
            step = int(strand + "1")
            preprocess_roles = fill_introns if options["infer_introns"] else list
            roles_by_start = {
                a: preprocess_roles([role_of.get(x, "NONCODING") for x in preds[a:b]])
                for is_scored, a, b in find_runs(mask)
                if is_scored
            }
            strand_transcripts = [t for t in annotation.transcripts if (t.sequence, t.strand) == (name, strand)]
            strand_transcripts = [t for t in strand_transcripts if t.cds or config.cds_label is None]
            roles = compute_true_roles(
                strand_transcripts, labels, roles_by_start, 3 * (options["stop_codon"] == "either")
            )[start:end]
            truth[name, start, strand == "-"] = roles
            gt = preprocess_roles(roles)
            pred = roles_by_start[start]
            for chain in find_genes(pred, scheme)[0].values():
                predicted.add((name, strand, tuple((low + start, high + start) for low, high in chain)))
            if options["stop_codon"] == "either":
                pred = align_stop_codons(gt[::step], pred[::step], scheme)[::step]
            chains = [t.cds if scheme.scope == {"CDS"} else t.exons for t in strand_transcripts]
            counts = levels.count_in_interval(pred, start, chains, scheme, options["truncated"])
            expected[name, start, strand == "-"] = counts
    for window in rng.sample(windows, len(windows)):
        metric.update(**window)

    report = metric.report()
    totals = levels.compute_level_scores(expected.values())
    assert_contains(report.to_dict()["annotation_levels"], totals)
    keys = list(itertools.product(levels.LEVELS, ("precision", "recall", "f1")))
    scalars = {key: float(value) for key, value in metric.compute().items()}
    assert_contains(scalars, {f"{level}_{rate}": totals[level][rate] for level, rate in keys})
    assert any("the reference does not name" in note for note in report.notes)
    scope = config.evaluation_scope
    written = [(t.sequence, t.strand, t.sections(scope)) for t in metric.predictions().transcripts if t.sections(scope)]
    assert sorted(written) == sorted(predicted)
    if options["details"]:
        for name in "abc":
            for run_table in get_sequence_runs(report, name):
                roles = np.array(config.label_names)[run_table.target].repeat(run_table.end - run_table.start)
                assert roles.tolist() == truth[name, run_table.start[0], run_table.reverse]
        table = report.per_sequence
        expected_rows = [
            levels.compute_level_scores([expected[key]])
            for key in zip(*map(table.get, ("id", "start", "reverse")), strict=True)
        ]
        assert len(expected_rows) == len(expected)
        for level, rate in keys:
            assert np.nan_to_num(table[f"{level}_{rate}"]) == pytest.approx([row[level][rate] for row in expected_rows])


@pytest.mark.parametrize("scope", ["cds", "transcript_exon"])
def test_annotations_with_isoforms_match_naive_implementation(scope):
    rng = random.Random(scope)
    for _ in range(30):
        all_isoforms = make_random_annotation(rng)
        preds, target = (all_isoforms.filter(lambda _: rng.random() < 0.7) for _ in range(2))
        for sequences in ("ab", "b"):
            counts = [
                levels.count_level_matches(
                    *(
                        {t.sections(scope) for t in a.transcripts if t.id[:2] == strand_key} - {()}
                        for a in (preds, target)
                    )
                )
                for strand_key in map("".join, itertools.product(sequences, "+-"))
            ]
            assert_contains(
                compare_annotations(preds, target, scope, sequences=list(sequences)),
                levels.compute_level_scores(counts),
            )


def test_locus_precision_is_a_fraction_of_predicted_loci(shared):
    """One predicted locus bridges both true ones, and another is invented."""
    files = (shared / "annotation_faults" / f"locus_precision{end}.gtf" for end in ("", "_target"))
    expected = {"tp": 2, "fp": 1, "fn": 0, "precision": 0.5, "recall": 1.0, "f1": 2 / 3}
    assert_contains(compare_annotations(*files)["locus"], expected)


def test_sequences_missing_from_predictions():
    def make_annotation(**sizes):
        chains = [((10 * i, 10 * i + 6),) for i in range(10)]
        transcripts_by_name = {
            n: [Transcript(str(c), "+", c, c, str(c), n) for c in chains[:size]] for n, size in sizes.items()
        }
        return Annotation.from_transcripts("made", itertools.chain(*transcripts_by_name.values()), transcripts_by_name)

    with pytest.warns(UserWarning, match="'b', that hold 1 of the 10 transcripts.*sequences"):
        assert compare_annotations(make_annotation(a=9), make_annotation(a=9, b=1))["locus"]["recall"] == 0.9
    with warnings.catch_warnings(action="error"):
        assert compare_annotations(make_annotation(a=10), make_annotation(a=10, b=1))["locus"]["fn"] == 1
        assert (
            compare_annotations(make_annotation(a=9), make_annotation(a=9, b=5), sequences=["a"])["locus"]["recall"]
            == 1
        )
        assert compare_annotations(make_annotation(a=9), make_annotation(a=9, b=5), sequences=["b"])["locus"]["fn"] == 5
    with pytest.raises(ValueError, match="'c'"):
        compare_annotations(make_annotation(a=9), make_annotation(a=9, b=1), sequences=["a", "c"])


@pytest.mark.parametrize("decoded", [False, True], ids=["argmax", "decoded"])
def test_flipped_row_equals_reverse_complemented_reverse_row(decoded):
    generator = torch.Generator().manual_seed(0)
    # Three genes of the minus strand, as the plus strand shows them.
    target = torch.tensor(([0] * 7 + [1] * 9 + [2] * 8 + [1] * 9 + [0] * 7) * 3)
    text = ("C" * 7 + "TTAGGGGGG" + "CTGGGGAC" + "GGGGGGCAT" + "C" * 7) * 3
    dna = torch.tensor(["ACGT".index(letter) for letter in text])
    annotation = Annotation.from_labels(target, FLY, sequence="a", strand="-")
    target, dna = (track.unfold(0, 60, 20) for track in (target, dna))
    scores = 3 * one_hot(target, 3) + torch.randn(4, 60, 3, generator=generator)
    starts = torch.arange(0, 80, 20)
    mask = torch.arange(60).expand(4, 60) > 4
    results = []
    for flipped in ([False] * 4, [True] * 4, [True, False, False, True]):
        flipped = torch.tensor(flipped)
        rows = {"preds": scores, "target": target, "mask": mask, "dna": dna}
        rows = {
            k: torch.stack([r.flip(0) if f else r for r, f in zip(v, flipped, strict=True)]) for k, v in rows.items()
        }
        rows["dna"] = torch.where(flipped[:, None], 3 - rows["dna"], rows["dna"])
        rows |= {"ids": "a", "starts": starts + 59 * flipped, "flipped": flipped, "reverse": ~flipped}
        decoder = Decoder(FLY, min_intron=5, min_cds=9) if decoded else None
        for batch in (rows, rows | {"target": None}):
            metric = make_updated_metric(
                annotation, batch, GeneStructureMetrics, decoder=decoder, details=True, backend="torch"
            )
            report = metric.report()
            results.append(repr((report.to_dict(), report.per_gene, metric.predictions().transcripts)))
            assert report.n_sequences == 1 and report.scalars["exon_recall"] > 0
    assert len(set(results)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reverse": True}, "both flipped and reverse"),
        ({"flipped": [True]}, "flipped has 1 entries"),
        ({"flipped": ["+", "-"] * 4}, "flipped holds '\\+'"),
        ({"preds": [[0]]}, "preds must be a tensor"),
    ],
)
def test_invalid_batch_does_not_change_results(annotation, change, message):
    metric = make_updated_metric(annotation)
    before = metric.report().to_dict()
    with pytest.raises(ValueError, match=message):
        metric.update(**make_batch(annotation) | change)
    assert metric.report().to_dict() == before


def test_missing_reference_is_named_in_errors(annotation):
    with pytest.raises(ValueError, match="pass target= or make Stitched with a reference"):
        make_updated_metric(None, make_batch(annotation)).compute()
    row_metric = GeneMatch(FLY, key="locus_f1")
    for call in (row_metric.compute, lambda: Stitched(row_metric), lambda: GeneStructureCallback(row_metric)):
        with pytest.raises(ValueError, match="'locus_f1' needs a reference"):
            call()
    with pytest.raises(ValueError, match="reference must be an Annotation or a path, not dict"):
        Stitched(row_metric, reference={})


def test_ids_that_the_reference_does_not_name(annotation):
    assert not any("does not name" in note for note in make_updated_metric(annotation).report().notes)
    metric = Stitched(GeneMatch(FLY), reference=annotation)
    assert metric(**make_batch(annotation, "a") | {"ids": "x"})["locus_f1"] == 0  # the next batch may be named
    with pytest.raises(ValueError, match=r"lacks 'chra'.*renamed\(\{'a': 'chra'\}\)"):
        metric(**make_batch(annotation, "a") | {"ids": "chra"})
    with pytest.raises(ValueError, match=r"names only some of the ids, and lacks 'chrb'.*\{'b': 'chrb'\}"):
        make_updated_metric(annotation, make_batch(annotation, "ab") | {"ids": ["a", "a", "chrb", "chrb"]}).compute()
    with pytest.raises(ValueError, match="names none of the ids"):
        make_updated_metric(Annotation.from_labels({"other": [0]}, FLY), make_batch(annotation)).report()
    with pytest.raises(ValueError, match="the labels has no exon or CDS rows"):  # no sequence, so it raises immediately
        Stitched(GeneMatch(FLY), reference=Annotation.from_labels({}, FLY))
    with pytest.raises(ValueError, match="names none of the ids, and lacks 'x'.*renamed"):
        metric.compute()
    metric.update(**make_batch(annotation, "a"))
    assert any(note.startswith("2 scored sequence(s) have an id") for note in metric.report().notes)


@pytest.mark.parametrize("details", [False, True])
def test_no_scored_positions_give_zero_division_value(annotation, details):
    metric = Stitched(Sites(FLY, details=details, zero_division=0.25), reference=annotation)
    for _ in range(2):
        assert (float(metric.compute()["locus_f1"]), metric.report().n_sequences) == (0.25, 0)
        assert metric.predictions().transcripts == []
        metric.update(**make_batch(annotation), mask=torch.zeros(8, LENGTH, dtype=torch.bool))
    metric.update(**make_batch(annotation) | {"preds": torch.zeros(8, LENGTH)})
    assert (float(metric.compute()["locus_f1"]), len(metric.predictions())) == (0, 0)


def test_a_report_with_details(annotation, tmp_path):
    batch = make_batch(annotation)
    metric = make_updated_metric(
        annotation, metric_class=GeneStructureMetrics, metrics=["GENE_MATCH", "SITES"], details=True
    )
    truncated_batch = batch | {"preds": batch["preds"] * (torch.arange(LENGTH) < 50)}
    report = metric.report()
    worse = make_updated_metric(
        annotation, truncated_batch, GeneStructureMetrics, metrics=["GENE_MATCH", "SITES"], details=True
    ).report()
    assert 0 < report.standard_errors["transcript_recall"] < 0.2
    difference = compare(report, worse, "locus_f1")
    assert 0 < difference.low < report.scalars["locus_f1"] - worse.scalars["locus_f1"] < difference.high
    only_a = make_updated_metric(annotation, make_batch(annotation, "a")).report().scalars["locus_f1"]
    assert report.breakdown(str)["locus_f1"][0] == pytest.approx(only_a)

    report.save(tmp_path / "report.json")
    metric.persistent(True)
    loaded = metric.clone()
    loaded.reset()
    loaded.load_state_dict(metric.state_dict())
    copies = pickle.loads(pickle.dumps(metric)).report(), pickle.loads(pickle.dumps(report)), loaded.report()
    for copy in (*copies, Report.load(tmp_path / "report.json")):
        np.testing.assert_equal((copy.to_dict(), copy.per_sequence), (report.to_dict(), report.per_sequence))
    with pytest.raises(ValueError, match="other labels, families or options"):
        make_updated_metric(annotation).merge_state(make_updated_metric(annotation.longest_isoforms()))

    assert "locus_f1" in repr(report)
    write_html({"worse": worse}, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8").replace("<wbr>", "")
    assert all(text in page for text in ("locus_f1", "donor_site_f1", "Sites: a chart"))


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("with_target", [False, True])
def test_the_callback_logs_locus_f1_and_indexes_the_reference_once(annotation, with_target):
    class Echo(lightning.LightningModule):
        def validation_step(self, batch):
            return {"preds": one_hot(batch.pop("labels"), 3).float(), **batch}

    batch = make_batch(annotation)
    batch["labels"] = batch.pop("preds")
    batch |= {"dna": torch.full((8, LENGTH), 4), **({"target": batch["labels"]} if with_target else {})}
    loader = torch.utils.data.DataLoader([{k: v[row] for k, v in batch.items()} for row in range(8)], batch_size=3)
    expected = make_updated_metric(annotation).report().scalars["locus_f1"]
    metric = Stitched(GeneMatch(FLY, key="locus_f1"), reference=annotation)
    assert metric.higher_is_better and expected > 0
    callback = GeneStructureCallback(metric)
    with pytest.raises(ValueError, match="no validation or test epoch has ended"):
        callback.predictions()
    trainer_options = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], **trainer_options)
    with mock.patch.object(
        reference_module, "_ProjectedReference", wraps=reference_module._ProjectedReference
    ) as indexing:
        for _ in range(3):
            assert trainer.validate(Echo(), loader, verbose=False) == [{"val/locus_f1": pytest.approx(expected)}]
    assert indexing.call_count == 1
    assert callback.predictions().transcripts == make_updated_metric(annotation).predictions().transcripts != []


def test_reference_index_is_not_reused_for_other_intervals(annotation):
    metric = make_updated_metric(annotation)
    batch = make_batch(annotation)
    full_results = metric.report().to_dict()
    batch["mask"] = torch.arange(LENGTH).expand(8, -1) < 60
    metric.reset()
    metric.update(**batch)
    assert metric.report().to_dict() == make_updated_metric(annotation, batch).report().to_dict() != full_results


def test_predictions_equal_the_genes_of_whole_tracks(annotation):
    tracks = {(name, side): annotation.tracks(FLY).labels(name, 9, 100, side) for name in "abcd" for side in "+-"}
    metric = Stitched(Sites(FLY))
    for (name, side), track in tracks.items():
        metric.update(track, track, ids=name, starts=9, reverse=side == "-")
    expected = Annotation.from_labels(tracks, FLY, start=9).transcripts
    assert metric.predictions().transcripts == expected
    assert {t.partial for t in expected} == {False, True}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(12))
def test_splitting_sequences_between_genes_preserves_counts(seed):
    tracks = {
        (name, side): simulate.simulate_genome(40_000, seed + ord(name) + ord(side)) for name in "ab" for side in "+-"
    }
    options = [{}, {"stop_codon": "either"}, {"truncated": "score"}, {"infer_introns": True}][seed % 4]
    metric = Stitched(GeneStructureMetrics(FLY, **options), Annotation.from_labels(tracks, FLY))
    for (name, side), track in (tracks | {("unnamed", "+"): 0 * tracks["a", "+"]}).items():
        preds = torch.from_numpy(
            simulate.flicker(simulate.shift_boundaries(track, seed), seed, 0.3 ** (1 + seed % 3 * 3))
        )
        mask = torch.arange(40_000) % 17_001 > seed % 2 - 1
        rows = preds.view(4, -1)
        mask = mask.view(4, -1)
        metric.update(rows, mask=mask, ids=name, starts=range(0, 40_000, 10_000), reverse=side == "-")
    expected = metric.report().to_dict()
    LIMITS.max_single_pass_run_count = 0
    LIMITS.max_unchunked_run_count = 0
    LIMITS.stitching_chunk_run_count = 5 if seed % 3 else 900
    assert metric.report().to_dict() == expected
