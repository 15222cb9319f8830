"""NCBI's genetic codes. Biopython has the tables, and is imported only where more than the standard stops is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._errors import make_value_error, validate_integer

if TYPE_CHECKING:
    from Bio.Data.CodonTable import CodonTable

STANDARD_CODE = 1
STANDARD_STOPS = ("TAA", "TAG", "TGA")


def get_codon_table(genetic_code: int) -> CodonTable:
    """Return Biopython's table for the NCBI table number `genetic_code`, or raise `ValueError`."""
    from Bio.Data.CodonTable import unambiguous_dna_by_id as tables

    if (table_id := validate_integer("genetic_code", genetic_code)) not in tables:
        raise make_value_error(
            "{genetic_code} must be the number of an NCBI table ({}), not {}", ", ".join(map(str, tables)), table_id
        )
    return tables[table_id]


def lookup_stop_codons(genetic_code: int) -> tuple[str, ...]:
    """Return the codons that can end a CDS in `genetic_code`."""
    is_standard = validate_integer("genetic_code", genetic_code) == STANDARD_CODE
    return STANDARD_STOPS if is_standard else tuple(get_codon_table(genetic_code).stop_codons)


def get_ambiguous_stop_codons(genetic_code: int) -> list[str]:
    """Return the stop codons of `genetic_code` that can also encode an amino acid, as in the tables 27, 28 and 31."""
    if genetic_code == STANDARD_CODE:
        return []
    table = get_codon_table(genetic_code)
    return [codon for codon in table.stop_codons if codon in table.forward_table]
