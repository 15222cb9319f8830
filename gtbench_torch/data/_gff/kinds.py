"""Classify GFF3 and GTF rows by the feature type in their third column."""

from __future__ import annotations

import functools

#: Kinds up to `STOP` are child features, and those from `TRANSCRIPT` to `PROTEIN` are parent features. `POSITIONAL_CDS`
#: becomes `CDS` once its attributes are read. A `REGION` may give the length of its sequence.
EXON, UTR, CDS, POSITIONAL_CDS, STOP, SELENOCYSTEINE, START = range(7)
TRANSCRIPT, NONCODING_RNA, GENE, PROTEIN, SNAP, REGION, OTHER = range(7, 14)
CODON = 3

_UTRS = ("utr", "5utr", "3utr", "5'-utr", "3'-utr", "5'utr", "3'utr", "five_prime_utr", "three_prime_utr")
_REGIONS = ("region", "chromosome", "chromosome_arm", "scaffold", "supercontig", "contig", "databank_entry")
_KINDS = {
    **dict.fromkeys(("exon", "noncoding_exon", "pseudogenic_exon"), EXON),
    **dict.fromkeys(_UTRS, UTR),
    "cds": CDS,
    # AUGUSTUS and geneid can name coding exons by their position in the gene.
    **dict.fromkeys(("initial", "first", "internal", "terminal", "single"), POSITIONAL_CDS),
    "stop_codon": STOP,
    "start_codon": START,
    **dict.fromkeys(("selenocysteine", "stop_codon_redefined_as_selenocysteine", "so:0000885"), SELENOCYSTEINE),
    "mrna": TRANSCRIPT,
    # TAIR names these as a second parent of each CDS.
    **dict.fromkeys(("protein", "polypeptide"), PROTEIN),
    # Beside these, "Exon" means a coding exon, so reading the other rows alone would give wrong genes.
    **dict.fromkeys(("einit", "eterm", "esngl"), SNAP),
    **dict.fromkeys(_REGIONS, REGION),
}
_KINDS_BY_SUFFIX = {
    "_mrna": TRANSCRIPT,
    "rna": NONCODING_RNA,
    "transcript": TRANSCRIPT,
    "gene_segment": TRANSCRIPT,
    "gene": GENE,
}

#: The Sequence Ontology's accessions as of its release 2024-11-18, alternative ones included, under an equivalent
#: feature type.
_ACCESSIONS = {
    "exon": [147, 198, 507],
    "utr": [203, 204, 205],
    "cds": [316],
    "stop_codon": [319],
    "start_codon": [318],
    "polypeptide": [104, 358],
    "region": [1, 105, 148, 149, 340, 2000061],
    "transcript": [
        12, 78, 79, 120, 185, 209, 210, 211, 212, 213, 214, 215, 216, 217, 218, 219, 220, 221, 222, 223, 224, 225, 226,
        227, 228, 229, 230, 231, 232, 233, 234, 255, 325, 458, 466, 470, 478, 479, 483, 510, 516, 572, 574, 576, 580,
        582, 586, 589, 595, 596, 631, 632, 633, 634, 645, 647, 648, 665, 673, 681, 716, 734, 861, 862, 871, 872, 873,
        929, 932, 995, 1178, 1503, 1741, 1801, 1905, 1927, 2034, 2035, 2036, 2037, 2038, 2039, 2040, 2041, 2042, 2043,
        2111, 2114, 2116, 2118, 2130, 2138, 2139, 2208, 2244, 2245, 2246, 2292, 5837, 5856, 1001187, 1001197, 1001261,
        3000000,
    ],
    "ncrna": [
        13, 252, 253, 254, 256, 257, 258, 259, 260, 261, 262, 263, 264, 265, 266, 267, 268, 269, 270, 271, 272, 273,
        274, 275, 276, 356, 370, 372, 375, 377, 378, 379, 383, 384, 385, 386, 387, 388, 389, 390, 391, 392, 393, 394,
        395, 396, 397, 398, 399, 403, 404, 405, 407, 454, 584, 590, 593, 594, 602, 635, 636, 644, 646, 649, 650, 651,
        652, 653, 655, 766, 777, 778, 989, 990, 1000, 1001, 1002, 1035, 1036, 1179, 1187, 1244, 1463, 1800, 1870, 1877,
        1903, 1904, 1998, 2022, 2031, 2095, 2120, 2128, 2129, 2131, 2132, 2166, 2193, 2194, 2195, 2196, 2197, 2198,
        2199, 2200, 2247, 2291, 2337, 2338, 2343, 2344, 2345, 2346, 2347, 2348, 2352, 2354, 2356, 2369, 2370, 2371,
        2381, 2393, 5839, 5841, 5843, 5857,
    ],
    "gene": [
        43, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99, 100, 111, 127, 280, 281, 283, 285, 287, 288, 336, 363,
        373, 451, 455, 456, 459, 548, 654, 690, 692, 693, 697, 698, 704, 710, 711, 712, 721, 722, 795, 815, 816, 818,
        888, 889, 890, 891, 892, 896, 897, 898, 902, 941, 975, 996, 1044, 1217, 1219, 1263, 1264, 1265, 1266, 1267,
        1268, 1269, 1270, 1271, 1272, 1431, 1434, 1637, 1638, 1639, 1640, 1641, 1643, 1739, 1740, 1758, 1759, 1760,
        1841, 1867, 1868, 1869, 1897, 2097, 2098, 2099, 2100, 2101, 2102, 2103, 2104, 2105, 2106, 2107, 2108, 2109,
        2121, 2122, 2123, 2124, 2125, 2126, 2127, 2133, 2134, 2135, 2136, 2137, 2180, 2181, 2182, 2183, 2184, 2185,
        2189, 2236, 2237, 2238, 2239, 2240, 2242, 2243, 2336, 2339, 2341, 2342, 2353, 2355, 2358, 2359, 2360, 2361,
        2362, 2363, 2364, 2365, 2366, 2367, 2368, 2372, 2373, 2374, 2375, 2376, 2377, 2378, 2379, 2380, 1001196,
    ],
}  # fmt: skip
_TYPE_OF_ACCESSION = {f"so:{number:07}": name for name, numbers in _ACCESSIONS.items() for number in numbers}

_PSEUDOGENIC = {
    f"so:{number:07}" for number in (43, 336, 507, 516, 777, 778, 1758, 1759, 1760, 1841, *range(2097, 2110))
}

#: The classes of immunoglobulin and T-cell receptor gene segments. The first is for any other feature.
SEGMENT_CLASSES = ("", "V", "D", "J", "C")
#: By the lowercase type or biotype: the Sequence Ontology's, RefSeq's and Ensembl's.
_SEGMENT_INDICES = {
    name: index
    for index, (letter, accession) in enumerate(zip("vdjc", (466, 458, 470, 478), strict=True), 1)
    for name in f"{letter}_gene_segment so:{accession:07} {letter}_segment ig_{letter}_gene tr_{letter}_gene".split()
} | {"ig_lv_gene": 1, "vd_gene_segment": 1, "c_region": 4}


def get_segment_index(type_or_biotype: str) -> int:
    """Return the index in `SEGMENT_CLASSES` of the gene segment that ``type_or_biotype`` names, or 0."""
    return _SEGMENT_INDICES.get(type_or_biotype.strip().lower(), 0)


def is_pseudogenic(feature_type: str) -> bool:
    """Return whether `feature_type` is that of a pseudogene, or of its transcript or exon."""
    name = feature_type.strip().lower()
    return "pseudogen" in name or name in _PSEUDOGENIC


@functools.lru_cache(maxsize=1024)
def classify_feature_type(feature_type: str) -> int:
    """Return the kind constant for `feature_type`, which is a name or a Sequence Ontology accession."""
    name = feature_type.strip().lower()
    name = "gene" if name.startswith("gene_with_") else _TYPE_OF_ACCESSION.get(name, name)
    suffix_kinds = (kind for suffix, kind in _KINDS_BY_SUFFIX.items() if name.endswith(suffix))
    return _KINDS.get(name, next(suffix_kinds, OTHER))
