"""Write a simulated genome with a human's numbers of genes and isoforms, and two predictions of it."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

HUMAN_GENE_COUNT = 20_000
_CHROMOSOME_COUNT = 24
_MEAN_ISOFORM_COUNT = 12.5
_FASTA_LINE_LENGTH = 60
_COMPLEMENT = bytes.maketrans(b"ACGT", b"TGCA")

_Exons = list[tuple[int, int]]


class GenomeFiles(NamedTuple):
    """The paths of a simulated genome's files."""

    fasta: Path
    reference: Path
    predictions: tuple[Path, Path]

    @classmethod
    def in_directory(cls, directory: Path) -> GenomeFiles:
        predictions = directory / "first.gtf", directory / "second.gtf"
        return cls(directory / "genome.fa", directory / "reference.gff3", predictions)


class _Gene(NamedTuple):
    """A gene's coding exons, as zero-based intervals from left to right. Each holds complete codons."""

    name: str
    chromosome: str
    strand: str
    exons: _Exons


def write_genome_files(directory: Path, gene_count: int, has_dna: bool = True) -> GenomeFiles:
    """Write the files of `gene_count` genes to `directory`, unless they exist. The DNA has 150 kb for each gene."""
    files = GenomeFiles.in_directory(directory)
    genes, lengths = _simulate_genes(gene_count)
    directory.mkdir(parents=True, exist_ok=True)
    if not files.reference.exists():
        for seed, path in enumerate(files.predictions):
            with path.open("w") as file:
                file.writelines(_generate_prediction_lines(genes, seed))
        with files.reference.open("w") as file:
            file.writelines(_generate_reference_lines(genes, lengths))
    if has_dna and not files.fasta.exists():
        _write_fasta(files.fasta, genes, lengths)
    return files


def _simulate_genes(gene_count: int) -> tuple[list[_Gene], dict[str, int]]:
    """Return `gene_count` genes, and the length of each chromosome."""
    rng = random.Random(0)
    lengths = {f"chr{number + 1}": 0 for number in range(_CHROMOSOME_COUNT)}
    genes = []
    for index in range(gene_count):
        chromosome = f"chr{index * _CHROMOSOME_COUNT // gene_count + 1}"
        position = lengths[chromosome] + rng.randint(2_000, 200_000)
        exons = []
        for _ in range(rng.choice([1, 2, 3, 4, 6, 8, 10, 12, 16, 24])):
            start = position + 80 + int(rng.expovariate(1 / 5_500))
            position = start + 3 * rng.randint(20, 90)
            exons.append((start, position))
        lengths[chromosome] = position
        genes.append(_Gene(f"GENE{index:011}", chromosome, rng.choice("+-"), exons))
    return genes, {name: length + 5_000 for name, length in lengths.items()}


def _generate_reference_lines(genes: list[_Gene], lengths: dict[str, int]) -> Iterator[str]:
    """Yield GFF3 in Ensembl's style. Isoforms skip inner exons and differ in their UTRs, and a third are non-coding."""
    rng = random.Random(1)
    yield "##gff-version 3\n"
    yield from (f"##sequence-region {name} 1 {length}\n" for name, length in lengths.items())
    for gene in genes:
        exons = gene.exons
        yield _format_row(gene, "gene", exons[0][0] - 500, exons[-1][1] + 500, f"ID={gene.name};biotype=protein_coding")
        for isoform in range(rng.randint(1, int(2 * _MEAN_ISOFORM_COUNT) - 1)):
            cds = [exon for exon in exons if not isoform or exon in (exons[0], exons[-1]) or rng.random() < 0.6]
            spliced = list(cds)
            spliced[0] = spliced[0][0] - rng.randint(1, 500), spliced[0][1]
            spliced[-1] = spliced[-1][0], spliced[-1][1] + rng.randint(1, 500)
            is_coding = not isoform or rng.random() < 0.65
            name = f"{gene.name.replace('GENE', 'RNA')}.{isoform}"
            attributes = f"ID={name};Parent={gene.name};biotype={'protein_coding' if is_coding else 'retained_intron'}"
            yield _format_row(gene, "mRNA" if is_coding else "lnc_RNA", spliced[0][0], spliced[-1][1], attributes)
            yield from (_format_row(gene, "exon", *exon, f"Parent={name}") for exon in spliced)
            yield from (_format_row(gene, "CDS", *exon, f"Parent={name}") for exon in cds if is_coding)


def _generate_prediction_lines(genes: list[_Gene], seed: int) -> Iterator[str]:
    """Yield GTF with one transcript for each of `genes`, in which some exons are missing or end 3 bases late."""
    rng = random.Random(100 + seed)
    for index, gene in enumerate(genes):
        for start, end in [exon for exon in gene.exons if rng.random() > 0.03] or gene.exons:
            attributes = f'gene_id "g{index}"; transcript_id "g{index}.t1";'
            yield _format_row(gene, "CDS", start, end + 3 * (rng.random() < 0.03), attributes)


def _format_row(gene: _Gene, kind: str, start: int, end: int, attributes: str) -> str:
    phase = "0" if kind == "CDS" else "."
    return f"{gene.chromosome}\tsim\t{kind}\t{start + 1}\t{end}\t.\t{gene.strand}\t{phase}\t{attributes}\n"


def _write_fasta(path: Path, genes: list[_Gene], lengths: dict[str, int]) -> None:
    """Write DNA in which each of `genes` has its start codon, stop codon, splice sites and open reading frame."""
    background = np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), 1_000_003)
    with path.open("wb") as file:
        for name, length in lengths.items():
            line_count = length // _FASTA_LINE_LENGTH
            letters = np.resize(background, length)
            for gene in (gene for gene in genes if gene.chromosome == name):
                for index, (start, end) in enumerate(gene.exons if gene.strand == "+" else gene.exons[::-1]):
                    codons = [b"GCC"] * ((end - start) // 3)
                    codons[0] = b"ATG" if index == 0 else codons[0]
                    codons[-1] = b"TAA" if index == len(gene.exons) - 1 else codons[-1]
                    text = b"".join([b"AG", *codons, b"GT"])
                    text = text if gene.strand == "+" else text.translate(_COMPLEMENT)[::-1]
                    letters[start - 2 : end + 2] = np.frombuffer(text, np.uint8)
            lines = np.full((line_count, _FASTA_LINE_LENGTH + 1), ord("\n"), dtype=np.uint8)
            lines[:, :-1] = letters[: line_count * _FASTA_LINE_LENGTH].reshape(line_count, -1)
            last_line = letters[line_count * _FASTA_LINE_LENGTH :].tobytes()
            file.writelines([f">{name}\n".encode(), lines.tobytes(), last_line + b"\n" * bool(last_line)])
