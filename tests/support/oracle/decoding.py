"""Legal labellings and their total scores, without an automaton: all completions of a truncated gene are tried.

A *shape* has a letter for each base: B for background, I for intron, and E, C or U for exon, CDS or UTR. In DNA, a
question mark is a base that may be anything. A *reading* of a shape holds the ids that fit each of its bases.
"""

import functools
import itertools
import re

import numpy as np

LETTERS = {
    "background_label": "B",
    "exon_label": "E",
    "cds_label": "C",
    "five_prime_utr_label": "U",
    "three_prime_utr_label": "U",
    "utr_label": "U",
    "intron_label": "I",
    "splice_donor_label": "I",
    "splice_acceptor_label": "I",
}


def quantize_oracle_scores(scores):
    """Quantize float32 `scores` ``[..., C]``, which have no positive infinity, relative to the best class."""
    below = scores - scores.max(-1, keepdims=True)
    return np.round(np.maximum(below, np.float32(-32)) * np.float32(256)).astype(np.int64)


@functools.cache
def expand_wildcards(pattern):
    return frozenset(map("".join, itertools.product(*("ACGTN" if base == "?" else base for base in pattern))))


class Grammar:
    """``labels`` holds the keyword arguments of one strand. Ids that it does not name are background."""

    def __init__(
        self,
        labels,
        channels,
        min_intron=20,
        min_cds=60,
        gene_penalty=0.0,
        intron_penalty=0.0,
        splice_motifs=("GT-AG", "GC-AG"),
        start_codons=("ATG",),
        stop_codons=("TAA", "TAG", "TGA"),
        bias=None,
        split_start_codon=False,
    ):
        self.split_start_codon = split_start_codon
        self.min_intron = min_intron
        self.min_cds = min_cds
        self.gene_penalty = round(256 * gene_penalty)
        self.intron_penalty = round(256 * intron_penalty)
        self.motifs = {motif.replace("-", "") for motif in splice_motifs}
        self.starts = set(start_codons)
        self.stops = set(stop_codons)
        self.phases = labels.get("phases") or {}
        self.marks = labels.get("marks") or {}
        self.ids = {}
        self.letter_of = ["B"] * channels
        for role, letter in LETTERS.items():
            role_ids = [] if labels.get(role) is None else np.ravel(labels[role]).tolist()
            self.ids[role] = [label for label in role_ids if label < channels]
            for label in self.ids[role]:
                self.letter_of[label] = letter
        role_of = {label: role for role, ids in self.ids.items() for label in ids if role != "background_label"}
        names = [role_of.get(label, "noncoding").removesuffix("_label").upper() for label in range(channels)]
        self.bias = np.array([round(256 * (bias or {}).get(name, 0)) for name in names])
        for role in ("five_prime_utr_label", "three_prime_utr_label"):
            self.ids[role] += self.ids["utr_label"]
        self.background = tuple(label for label in range(channels) if self.letter_of[label] == "B")
        self.find_matching_ids = functools.cache(self.find_matching_ids)

    def find_matching_ids(self, role, phase=None, marks=()):
        ids = [label for label in self.ids[role] if phase is None or self.phases.get(label, phase) == phase]
        marked = [label for label in ids if self.marks.get(label) in marks]
        return tuple(marked or [label for label in ids if label not in self.marks])

    def shape(self, labels):
        return "".join([self.letter_of[label] for label in labels])

    def is_legal(self, labels, dna=None):
        dna = dna or "?" * len(labels)
        for gene in re.finditer("[^B]+", self.shape(labels)):
            start, stop = gene.span()
            readings = self.list_gene_readings(gene[0], dna[start:stop], start == 0, stop == len(labels))
            if not any(all(map(tuple.__contains__, reading, labels[start:stop])) for reading in readings):
                return False
        return True

    def compute_penalty(self, shape):
        genes = len(re.findall("B[^B]", shape))
        introns = len(re.findall("[ECU]I", shape))
        return genes * self.gene_penalty + introns * self.intron_penalty

    def total(self, labels, scores):
        """Return the total score of `labels` under the integer `scores` ``[L, C]``."""
        return int((scores + self.bias)[np.arange(len(labels)), labels].sum()) - self.compute_penalty(
            self.shape(labels)
        )

    def remove_short_genes(self, labels):
        labels = list(labels)
        for gene in re.finditer("(?<=B)[^B]+(?=B)", self.shape(labels)):
            if self.ids["cds_label"] and gene[0].count("C") < self.min_cds:
                labels[gene.start() : gene.end()] = self.ids["background_label"][:1] * len(gene[0])
        return labels

    def enumerate(self, dna):
        """Every legal labelling, as pairs of a shape and a reading. The beginning of a legal one is legal too."""
        gene_readings = functools.cache(lambda *gene: sorted(set(self.list_gene_readings(*gene))))

        def readings(shape):
            segment_readings = [
                [(self.background,)]
                if segment[0] == "B"
                else gene_readings(
                    segment[0], dna[slice(*segment.span())], segment.start() == 0, segment.end() == len(shape)
                )
                for segment in re.finditer("B|[^B]+", shape)
            ]
            return [sum(chosen, ()) for chosen in itertools.product(*segment_readings)]

        shapes = [""]
        for _ in dna:
            longer = [shape + letter for shape in shapes for letter in sorted(set(self.letter_of))]
            shapes = [shape for shape in longer if readings(shape)]
        return [(shape, reading) for shape in shapes for reading in readings(shape)]

    def compute_best_totals(self, labellings, scores):
        """Return the best total among `labellings` for each row of the integer `scores` ``[B, L, C]``."""
        scores = scores + self.bias
        best_of = functools.cache(lambda position, ids: scores[:, position, list(ids)].max(1))
        totals = [
            sum(best_of(position, ids) for position, ids in enumerate(reading)) - self.compute_penalty(shape)
            for shape, reading in labellings
        ]
        return np.max(totals, 0).tolist()

    def list_gene_readings(self, shape, dna, open_before, open_after):
        """Yield the readings of one gene. Completions of six coding bases cover a CDS and all its phases."""
        exons = ["", "U", *("C" * count for count in range(1, 7))] if self.ids["cds_label"] else ["", "E"]
        introns = ["", "I", "I" * self.min_intron] if self.ids["intron_label"] else [""]
        joined = shape.replace("I", "")
        bases = "".join([base for letter, base in zip(shape, dna, strict=True) if letter != "I"])
        for before, after in itertools.product(exons if open_before else [""], exons if open_after else [""]):
            if not self.is_transcript(before + joined + after, "?" * len(before) + bases + "?" * len(after)):
                continue
            for prefix, suffix in itertools.product(introns if open_before else [""], introns if open_after else [""]):
                prefix = before + prefix
                suffix = suffix + after
                reading = self.read_complete_gene(prefix + shape + suffix, "?" * len(prefix) + dna + "?" * len(suffix))
                if reading and all(reading):
                    yield tuple(reading[len(prefix) : len(prefix) + len(shape)])

    def is_transcript(self, shape, dna):
        if not self.ids["cds_label"]:
            return bool(shape)
        if not (cds := re.fullmatch("U*((?:CCC){2,})U*", shape)):
            return False
        start, *middle, stop = (expand_wildcards(dna[position : position + 3]) for position in range(*cds.span(1), 3))
        return bool(start & self.starts and stop & self.stops) and not any(codon <= self.stops for codon in middle)

    def read_complete_gene(self, shape, dna):
        """Return the reading of a gene whose joined exons are a transcript, or None if an intron is illegal."""
        if "I" in (shape[0], shape[-1]):
            return None
        reading = []
        coding = 0
        all_coding = shape.count("C")
        for run in re.finditer("I+|[^I]+", shape):
            start, stop = run.span()
            if shape[start] == "I":
                ends = expand_wildcards(dna[start : start + 2] + dna[stop - 2 : stop]) if stop - start >= 4 else set()
                if stop - start < self.min_intron or not ends & self.motifs:
                    return None
                if coding in (1, 2) and not self.split_start_codon:
                    return None
                inside = self.find_matching_ids("intron_label", coding % 3 if 0 < coding < all_coding else None)
                donor, acceptor = (tuple(self.ids[f"splice_{site}_label"]) for site in ("donor", "acceptor"))
                reading += [donor or inside, donor + inside, *[inside] * (stop - start - 4)]
                reading += [acceptor + inside, acceptor or inside]
                continue
            for position in range(start, stop):
                marks = ("after_intron",) if position == start > 0 else ()
                marks += ("before_intron",) if position + 1 == stop < len(shape) else ()
                if shape[position] == "C":
                    marks += ("start",) if coding < 3 else ("stop",) if coding >= all_coding - 3 else ()
                    reading.append(self.find_matching_ids("cds_label", coding % 3, marks))
                    coding += 1
                else:
                    utr = "three_prime_utr_label" if coding else "five_prime_utr_label"
                    reading.append(self.find_matching_ids("exon_label" if shape[position] == "E" else utr, None, marks))
        return reading
