"""``viterbi(inputs, labels)``: fill ``labels`` (int64 ``[B, L]``, contiguous) with the best legal labelling.

An *automaton state* is a state of the automaton that reads a spliced transcript: background, each base of the start
codon, and so on. An intron leaves the automaton state unchanged, so every quantity below is a vector over the automaton
states. Each holds the best *path score* among the paths whose base at this position is:

================= =====================================================================================================
exon              background or exonic, with no intron next
exon_before_donor exonic, with an intron next
donor_first       an intron's first; like the next three, one vector for each donor class
intron_any_length in an intron, from its second base on; only the end of a sequence may follow
intron_min_length inside an intron that is long enough to end after two more bases
acceptor_first    an intron's second last
acceptor_last     an intron's last
================= =====================================================================================================

An id's *score* is its quantized score plus its ``bias``. With ``e[kind]`` the best score among the automaton state's
ids of that `BaseKind`, and the previous position's values on the right, a step is::

    plain             = max over k where allowed[base, k] of exon[sources[k]]
                        - gene_penalty             from automaton state 0 to another
    spliced           = max over k where allowed[base, k] of acceptor_last[sources[k]]
    exon              = max(plain + e[PLAIN], spliced + e[AFTER])
    exon_before_donor = max(plain + e[BEFORE], spliced + e[BETWEEN])
    donor_first       = exon_before_donor + e[DONOR] - intron_penalty
                                                   where this base and the next are a donor of the class
    donor_second      = donor_first + e[SECOND]
    intron_any_length = max(intron_any_length + e[INSIDE], donor_second)
    intron_min_length = max(intron_min_length + e[INSIDE],
                            donor_second of min_intron_interior positions ago + e[INSIDE] of each position since)
    acceptor_first    = intron_min_length + e[SECOND_LAST]
                                                   where this base and the next are an acceptor of the class
    acceptor_last     = max over the donor classes of acceptor_first + e[ACCEPTOR]

A kind that is not ``possible`` in an automaton state gives negative infinity. Ties go to the earlier term: the first
argument, the lowest k, the lowest donor class. The result is the path to the best final path score. Those are ordered
as in the table without ``intron_min_length``, then by donor class, then by automaton state. Each base of the path gets
the first of its ids with the best score.

Before a sequence, ``exon`` is 0 in all automaton states, and the other vectors are 0 in those that allow an intron; but
``donor_first`` and ``acceptor_first`` only if `ANY_BASE` and the first base are a donor, or an acceptor. No
``donor_second`` precedes a sequence, and its first position has no penalty. The base after a sequence is `ANY_BASE`,
and so is every base without DNA.

Last, a gene that touches neither end of its sequence and has fewer than ``min_cds`` coding bases becomes
``background``, as does every masked position. If the scores are invalid, some unmasked position holds a
`ScoreErrorCode` instead, and the other labels are undefined.
"""
