"""Repair of stop codons and phases from the DNA or another annotation, and genes across a circular origin.

Reads data/genomes/fly_2L.
"""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from gtbench_torch import Annotation, GenomeWindows, LabelConfig, Transcript, read_annotation
from gtbench_torch.data._cds_repair import drop_isoforms_with_inner_stops, reconcile_stop_codons, repair_with_genome
from gtbench_torch.data._chains import merge_into_chain
from gtbench_torch.data._codons import lacks_stop, locate_stop_probes
from gtbench_torch.data._genome import Genome

TIBERIUS = LabelConfig.preset("tiberius")
CASES = Path(__file__).parents[1] / "cases"
COMPLEMENT = str.maketrans("ACGT", "TGCA")


def get_target_tracks(fasta, annotation, length=2000, **options):
    """Return the target labels of each (sequence, strand) of `fasta`, in ascending coordinate order."""
    parts = {}
    for item in GenomeWindows(fasta, annotation, TIBERIUS, length=length, stride=length, **options):
        row = item["target"][item["mask"]]
        parts.setdefault((item["ids"], "+-"[item["flipped"]]), []).append(row.flip(0) if item["flipped"] else row)
    return {key: torch.cat(rows).numpy() for key, rows in parts.items()}


def make_annotation(transcripts, source="genes"):
    return Annotation.from_transcripts(source, transcripts)


def expand_to_positions(chain):
    return [position for start, end in chain for position in range(start, end)]


def positions_to_chain(positions):
    return merge_into_chain((position, position + 1) for position in positions)


def remove_stop_codon(transcript):
    coding = expand_to_positions(transcript.cds)
    cds = positions_to_chain(coding[:-3] if transcript.strand == "+" else coding[3:])
    return transcript._replace(cds=cds, exons=cds if transcript.exons == transcript.cds else transcript.exons)


def make_genome_and_transcript(directory, pattern, strand, **fields):
    """Return a genome and its transcript from `pattern`: uppercase bases are CDS, and bases in brackets are UTR."""
    letters = ""
    in_utr = []
    for index, segment in enumerate(pattern.replace("]", "[").split("[")):
        letters = letters + segment
        in_utr = in_utr + [index % 2] * len(segment)
    if strand == "-":
        letters = letters[::-1].translate(str.maketrans("ACGTacgt", "TGCAtgca"))
        in_utr = in_utr[::-1]
    (directory / "genome.fa").write_text(f">s\n{letters}\n")
    cds = [position for position, letter in enumerate(letters) if letter.isupper()]
    exons = positions_to_chain([*cds, *np.flatnonzero(in_utr).tolist()])
    return Genome(directory / "genome.fa"), Transcript("g", strand, exons, positions_to_chain(cds), "t", "s", **fields)


@pytest.mark.parametrize("case", ["stop_outside_cds", "wrong_first_phase", "circular_origin"])
def test_repaired_targets_match_stored_expectations(case):
    expected = json.loads((CASES / case / "expected.json").read_text())["right"]
    tracks = get_target_tracks(CASES / case / "genome.fa", CASES / case / "genes.gff3")
    assert expected and set(expected) <= {"mark", "coding"}
    for record in expected.get("mark", []):
        assert (
            TIBERIUS.marks.get(tracks[record["sequence"], record["strand"]][record["position"] - 1]) == record["mark"]
        )
    for record in expected.get("coding", []):
        for first, last in record["cds"]:
            assert np.isin(tracks[record["sequence"], record["strand"]][first - 1 : last], TIBERIUS.cds_label).all()


@pytest.mark.parametrize("strand", "+-")
@pytest.mark.parametrize(
    ("pattern", "phase", "expected_pattern", "expected_phase"),
    [
        ("ccATGCCCtaacc", 0, "ccATGCCCTAAcc", 0),
        ("ATGCCCtag", 0, "ATGCCCTAG", 0),
        ("ccATGCCC[taacc]c", 0, "ccATGCCCTAA[cc]c", 0),
        ("ccATGCCC[t]gacc", 0, "ccATGCCCTGAcc", 0),
        ("ATGCCCgtcag[taac]", 0, "ATGCCCgtcagTAA[c]", 0),
        ("ATGCCC[t]gtcag[a]gtcag[ac]", 0, "ATGCCCTgtcagAgtcagA[c]", 0),
        ("[c]gtag[c]ATGCCC[ta]gtcag[a]", 0, "[c]gtag[c]ATGCCCTAgtcagA", 0),
        ("CCCCCCCtaa", 1, "CCCCCCCTAA", 1),
        ("ATGCCCTAAcc", 2, "ATGCCCTAAcc", 0),
        ("AgtagTGCCCtaacc", 1, "AgtagTGCCCTAAcc", 0),  # both the phase and the stop codon are wrong
        # No repair is expected:
        ("ATGCCCTgtagAgtagAtaa", 0, None, 0),  # it has a stop codon
        ("ATGCCC[c]taa", 0, None, 0),
        ("ATGCCCtaagtag[ccc]", 0, None, 0),  # the stop codon is in an intron
        ("ATGCCNtaa", 0, None, 0),
        ("ATGCCCta", 0, None, 0),
        ("ATGCCCCtaa", 0, None, 0),  # out of frame
        ("CCCCCCtaa", 1, None, 1),  # out of frame, and the DNA does not contradict the phase
        ("ATGTGACCCTAA", 1, None, 1),
        ("ATGCCCCCC", 1, None, 1),
    ],
)
def test_transcript_is_repaired_from_the_dna(tmp_path, strand, pattern, phase, expected_pattern, expected_phase):
    _, expected = make_genome_and_transcript(tmp_path, expected_pattern or pattern, strand, phase=expected_phase)
    genome, transcript = make_genome_and_transcript(tmp_path, pattern, strand, phase=phase)
    on_missing_sequence = transcript._replace(sequence="lacking")
    annotation = make_annotation([transcript, on_missing_sequence])
    repaired = repair_with_genome(annotation, genome)
    assert repaired.transcripts == [expected, on_missing_sequence]
    assert (repaired is annotation) == (expected_pattern is None)
    assert annotation.transcripts == [transcript, on_missing_sequence]


def test_partial_end_is_not_extended(tmp_path):
    genome, transcript = make_genome_and_transcript(tmp_path, "ATGCCCtaa", "+", partial=True, cut_at_end=True)
    annotation = make_annotation([transcript])
    assert repair_with_genome(annotation, genome) is annotation


def test_stop_probes_are_in_reading_order_and_may_be_out_of_bounds():
    chain = (1, 2), (5, 10)
    table = make_annotation([Transcript("g", "-", chain, chain), Transcript("h", "+", chain, ())]).table
    assert [array.tolist() for array in locate_stop_probes(table)] == [[0], [[6, 5, 1, 0, -1, -2]]]


@pytest.mark.parametrize("strand", "+-")
def test_isoforms_are_dropped_up_to_the_longest_without_an_inner_stop(tmp_path, strand):
    letters = "GCCTAAGCCGCCGCCTAA"
    (fasta := tmp_path / "genome.fa").write_text(
        f">a\n{letters if strand == '+' else letters.translate(COMPLEMENT)[::-1]}\n"
    )
    # By gene, longest first: each CDS's start and end in `letters`, its phase, and whether it is retained.
    genes = {
        "third": [(0, 18, 0, False), (3, 18, 0, False), (6, 18, 0, True), (0, 9, 0, True)],
        "none": [(0, 18, 0, True), (0, 9, 0, True)],
        "phase": [(1, 18, 2, False), (0, 14, 1, True), (6, 18, 0, True)],
        "single": [(0, 18, 0, True)],
    }
    transcripts, expected_ids = [], []
    for gene_id, isoforms in genes.items():
        for index, (start, end, phase, is_retained) in enumerate(isoforms):
            cds = ((start, end) if strand == "+" else (len(letters) - end, len(letters) - start),)
            transcripts.append(Transcript(gene_id, strand, cds, cds, f"{gene_id}.{index}", "a", phase))
            expected_ids += [f"{gene_id}.{index}"] * is_retained
    table = drop_isoforms_with_inner_stops(make_annotation(transcripts).table, Genome(fasta), ["TAA"])
    assert table["id"].tolist() == expected_ids


def test_mismatched_dna_flags_no_missing_stop_codon():
    stop_outside = [1, 1, 1, 3, 0, 0]
    stop_inside = [3, 2, 0, 4, 4, 4]
    neither = [1] * 6
    unknown_bases = [4] * 6
    for rows, flagged in (
        ([stop_outside, stop_inside, *[neither] * 2, *[unknown_bases] * 9], 1),
        ([stop_outside, stop_inside, *[neither] * 3], 0),
    ):
        assert lacks_stop(np.array(rows, dtype=np.uint8)).tolist() == [flagged] + [False] * (len(rows) - 1)
    assert not lacks_stop(np.array([stop_outside], dtype=np.uint8), ["TGA"]).any()


def test_real_reference_is_unchanged_and_removed_stop_codons_are_restored(shared):
    directory = shared / "data/genomes/fly_2L"
    reference = read_annotation(directory / "flybase.gff3.gz")
    genome = Genome(directory / "genome.fa.gz")
    assert repair_with_genome(reference, genome) is reference
    stripped = make_annotation(map(remove_stop_codon, reference.transcripts))
    actual = get_target_tracks(directory / "genome.fa.gz", stripped, 500_000)
    has_inner_stop = {"FBtr0329895"}
    tracks = reference.filter(lambda transcript: transcript.id not in has_inner_stop).tracks(TIBERIUS, fine=True)
    for (name, strand), labels in actual.items():
        assert np.array_equal(labels, tracks.labels(name, 0, len(labels), strand))


# Repair from a second annotation


def generate_genes(count):
    """Yield `count` two-exon genes on both strands of two sequences."""
    for index in range(count):
        chain = (100 * index + 10, 100 * index + 20), (100 * index + 40, 100 * index + 60)
        yield Transcript(f"g{index}", "+-"[index % 2], chain, chain, f"t{index}", f"s{2 * index // count}")


@pytest.mark.parametrize("argument_order", [1, -1])
@pytest.mark.parametrize(
    ("gene_count", "stopless_count", "is_repaired"),
    [(20, 20, True), (19, 19, False), (20, 11, True), (20, 10, False), (14_000, 7_001, True), (14_000, 30, False)],
)
def test_stop_codons_are_added_if_most_transcripts_lack_them(argument_order, gene_count, stopless_count, is_repaired):
    complete = list(generate_genes(gene_count))
    files = (
        make_annotation([*map(remove_stop_codon, complete[:stopless_count]), *complete[stopless_count:]], "short"),
        make_annotation(complete[::-1]),
    )
    *repaired, warning = reconcile_stop_codons(*files[::argument_order])
    first, second = repaired[::argument_order]
    assert second is files[1]
    if is_repaired:
        assert first.transcripts == complete
        assert warning.startswith("short lacks its stop codons")
    else:
        assert first is files[0] and warning is None


def test_unpaired_transcripts_gain_a_stop_codon_unless_partial():
    *paired, unpaired, partial = generate_genes(22)
    partial = remove_stop_codon(partial)._replace(partial=True, cut_at_end=True)
    stopless = make_annotation([*map(remove_stop_codon, [*paired, unpaired]), partial])
    assert reconcile_stop_codons(stopless, make_annotation(paired))[0].transcripts == [*paired, unpaired, partial]


@pytest.mark.parametrize(
    "transform",
    [
        lambda transcript: transcript._replace(sequence="other"),
        lambda transcript: transcript._replace(partial=True, cut_at_end=True),
        lambda transcript: transcript._replace(
            cds=((transcript.cds[0][0], transcript.cds[0][1] - 3), transcript.cds[1])
        ),
        lambda transcript: transcript._replace(cds=()),
    ],
)
def test_transcripts_with_other_differences_trigger_no_repair(transform):
    complete = list(generate_genes(30))
    assert (
        reconcile_stop_codons(
            make_annotation(transform(remove_stop_codon(transcript)) for transcript in complete),
            make_annotation(complete),
        )[2]
        is None
    )


# Circular sequences


def write_circular_genome(directory, letters, rows, attributes=";Is_circular=true"):
    """Write a FASTA and a GFF3 file in `directory`, and return their paths.

    Each of `rows` is (name, strand, zero-based CDS start, end).
    """
    (directory / "circle.fa").write_text(f">c\n{letters}\n")
    lines = [f"c\t.\tregion\t1\t{len(letters)}\t.\t+\t.\tID=c{attributes}"]
    lines += [f"c\t.\tCDS\t{start + 1}\t{end}\t.\t{strand}\t0\tParent={name}" for name, strand, start, end in rows]
    (directory / "circle.gff3").write_text("\n".join(lines) + "\n")
    return directory / "circle.fa", directory / "circle.gff3"


@pytest.mark.parametrize("strand", "+-")
def test_circular_targets_are_independent_of_the_origin(tmp_path, strand):
    """The gene "long" lacks its stop codon. The gene "short" overlaps it after the repair, so the track omits it."""
    letters = "C" * 10 + "ATGCC" + "GTCCCCAG" + "CCCC" + "TAA" + "C" * 8 + "ATGCCCTAG" + "C" * 5
    spans = {"long": [(10, 15), (23, 27)], "short": [(28, 34)], "apart": [(38, 47)]}
    size = len(letters)
    tracks = []
    if strand == "-":
        letters = letters[::-1].translate(COMPLEMENT)
        spans = {
            name: [(size - end, size - start) for start, end in intervals[::-1]] for name, intervals in spans.items()
        }
    for origin in range(size):
        shifts = {name: (intervals[0][0] - origin) % size - intervals[0][0] for name, intervals in spans.items()}
        rows = [
            (name, strand, a + shifts[name], b + shifts[name])
            for name, intervals in spans.items()
            for a, b in intervals
        ]
        files = write_circular_genome(tmp_path, letters[origin:] + letters[:origin], rows)
        tracks.append(np.roll(get_target_tracks(*files, length=16)["c", strand], origin))
    in_reading_order = tracks[0][:: 1 if strand == "+" else -1]
    assert np.flatnonzero(in_reading_order).tolist() == [*range(10, 30), *range(38, 47)]
    assert all(np.array_equal(*pair) for pair in itertools.pairwise(tracks))


@pytest.mark.parametrize(("attributes", "end"), [("", 36), (";Is_circular=true", 63)])
def test_only_circular_sequences_allow_coordinates_up_to_one_length_past_the_end(tmp_path, attributes, end):
    letters = "".join(random.Random(0).choices("ACGT", k=30))
    with pytest.raises(ValueError, match=f"reaches base {end} of 'c', past its end at 30"):
        get_target_tracks(*write_circular_genome(tmp_path, letters, [("g", "+", 21, end)], attributes))
