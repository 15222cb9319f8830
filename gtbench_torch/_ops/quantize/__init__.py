"""``quantize(inputs, data)``: store parts of a batch's scores and DNA in the form that the segment decoder reads.

A *score gap* is a quantized score, negated: how far a class lies below the best class of its position, from 0 to
``SCALE * FLOOR``. Gaps hold no bias, so every decoder of the same labels can read them.

``data`` is uint8, and `split_data` gives its two views: int16 gaps ``[positions, classes]``, and then one base for each
position. A part that has a destination is written there in reading direction. A part without one is only checked.

The operation returns int32 statistics ``[rows, STATISTIC_COUNT]`` on the scores' device, and does not synchronize.
They are sums over all parts of a row, modulo 2**32, so they do not depend on how the row is divided into parts.
`types.Statistic` defines the columns.
"""
