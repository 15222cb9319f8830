"""The recipe for Helixer's files, executed from docs/recipes.md. Reads data/genomes/helixer_rice."""

import doctest
from pathlib import Path

import numpy as np
import pytest

from gtbench_torch import read_annotation


@pytest.fixture(scope="module")
def decode_helixer_files():
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
    section = page.split("## Helixer's prediction file\n")[1].split("\n## ")[0]
    namespace = {}
    exec("".join(example.source for example in doctest.DocTestParser().get_examples(section)), namespace)
    return namespace["decode_helixer_files"]


def build_helixer_files(strands_by_name, chunk_length):
    """Return the input file and the prediction file, from each sequence's DNA and scores of both strands, 5′→3′.

    As in Helixer, both strands have the same chunks, so the minus strand begins with the padded one.
    """
    rows = []
    for name, (dna, scores) in strands_by_name.items():
        length = dna.shape[1]
        spans = [(start, min(start + chunk_length, length)) for start in range(0, length, chunk_length)]
        for start, end in spans + [span[::-1] for span in reversed(spans)]:
            index = np.s_[0, start:end] if start < end else np.s_[1, length - start : length - end]
            one_hot = np.array(list("ACGT"))[dna[index], None] == np.array(list("CATG"))
            padding = (0, chunk_length - len(one_hot)), (0, 0)
            # The network also outputs scores for the padding; these would be a gene if they were decoded.
            padded_scores = np.concatenate([scores[index], np.tile(np.float16([0, 0, 1, 0]), (padding[0][1], 1))])
            rows.append((name.encode(), (start, end), np.pad(one_hot.astype(np.float16), padding), padded_scores))
    names, start_ends, inputs, predictions = map(np.array, zip(*rows, strict=True))
    return {"data/seqids": names, "data/start_ends": start_ends, "data/X": inputs}, {"predictions": predictions}


@pytest.fixture(scope="module")
def rice(shared):
    directory = shared / "data/genomes/helixer_rice"
    with np.load(directory / "scores.npz") as file:
        return file["dna"], file["classes"], read_annotation(directory / "helixerpost.gff3")


# The gene's CDS is split by chunks of 3,450 and 6,000, and lies in a padded chunk with the last two lengths.
@pytest.mark.parametrize("chunk_length", [3_450, 6_000, 21_384, 16_000, 30_000])
def test_recipe_gives_the_cds_of_helixerpost_on_either_strand(decode_helixer_files, rice, chunk_length):
    dna, scores, reference = rice
    (expected,) = reference.transcripts
    length = dna.shape[1]
    # The only gene is on the plus strand, so the reverse complement is a second sequence.
    files = build_helixer_files({expected.sequence: (dna, scores), "reversed": (dna[::-1], scores[::-1])}, chunk_length)
    genes = decode_helixer_files(*files, batch_size=3).predictions().transcripts
    assert sorted((gene.sequence, gene.strand, gene.cds) for gene in genes) == [
        (expected.sequence, "+", expected.cds),
        ("reversed", "-", tuple((length - end, length - start) for start, end in reversed(expected.cds))),
    ]


def test_recipe_scores_against_a_reference(decode_helixer_files, rice):
    dna, scores, reference = rice
    files = build_helixer_files({reference.sequence_names[0]: (dna, scores)}, 6_000)
    assert decode_helixer_files(*files, reference).compute()["locus_f1"] == 1
