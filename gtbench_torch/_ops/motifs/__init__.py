"""``motifs(inputs, counts)``: build the mask of scored positions and count the target's splice motifs, before decoding.

It returns the mask as uint8 ``[B, L]``, or None if the inputs cannot mask a position. With DNA it also adds two numbers
to ``counts``: the target's introns, and those whose first and last two bases are a splice motif. An intron that could
match a motif only through unknown bases is in neither.

An intron here is a maximal run of at least `MIN_INTRON_LENGTH` intronic positions of one strand, with a scored position
on either side. Invalid values in the target or the mask are not reported here, but by `encode`.
"""
