"""The INSDC syntax of the ``transl_except`` attribute, as in ``(pos:complement(100..102),aa:Sec)``."""

from __future__ import annotations

import re

from .._transcripts import TranslationException

_LETTERS = {
    "Ala": "A", "Arg": "R", "Asn": "N", "Asp": "D", "Asx": "B", "Cys": "C", "Gln": "Q", "Glu": "E", "Glx": "Z",
    "Gly": "G", "His": "H", "Ile": "I", "Leu": "L", "Lys": "K", "Met": "M", "Phe": "F", "Pro": "P", "Pyl": "O",
    "Sec": "U", "Ser": "S", "Thr": "T", "Trp": "W", "Tyr": "Y", "Val": "V", "Xle": "J", "OTHER": "X", "TERM": "*",
}  # fmt: skip
_NAMES = {letter: name for name, letter in _LETTERS.items()}
_LETTERS_BY_LOWERCASE_NAME = {name.lower(): letter for name, letter in _LETTERS.items()}
_EXCEPTION = re.compile(r"pos:([^:]*),\s*aa:\s*([A-Za-z]+)")
_INTERVAL = re.compile(r"([0-9]{1,15})(?:\.\.>?([0-9]{1,15}))?")


def parse_exceptions(text: str) -> tuple[TranslationException, ...]:
    """Return the sorted exceptions in the unescaped attribute value ``text``. An unknown amino acid is X.

    >>> parse_exceptions("(pos:complement(join(5..6,20)),aa:Sec),(pos:1..2,aa:TERM)")
    ((((0, 2),), '*'), (((4, 6), (19, 20)), 'U'))
    """
    exceptions = set()
    for location, name in _EXCEPTION.findall(text):
        if codon := sorted((int(first) - 1, int(last or first)) for first, last in _INTERVAL.findall(location)):
            exceptions.add((tuple(codon), _LETTERS_BY_LOWERCASE_NAME.get(name.lower(), "X")))
    return tuple(sorted(exceptions))


def format_exception(exception: TranslationException, strand: str) -> str:
    """Return ``exception`` as one unescaped value of the attribute."""
    codon, letter = exception
    location = ",".join(f"{start + 1}..{end}" if end - start != 1 else str(end) for start, end in codon)
    location = f"join({location})" if len(codon) > 1 else location
    return f"(pos:{f'complement({location})' if strand == '-' else location},aa:{_NAMES[letter]})"
