"""The functions on runs for Triton's kernels, and the unused codes that these kernels use as sentinels."""

import triton
import triton.language as tl

from . import CODE_BITS, CODE_MASK

#: Roles are numbered from 1 to 9, so none of these is a pair of them.
ROW_END = tl.constexpr(0x01)
INVALID_CODES = 0xFD, 0xFE, 0xFF

_CODE_BITS = tl.constexpr(CODE_BITS)
_CODE_MASK = tl.constexpr(CODE_MASK)


@triton.jit
def is_masked_run(run):
    return run & _CODE_MASK == 0


@triton.jit
def pack_run(start, code):
    return start << _CODE_BITS | code


@triton.jit
def flag_invalid_codes(word):
    """Return a word in which the top bit of each byte is set if that byte of `word` is one of `INVALID_CODES`."""
    return word & word << 1  # no role has both of its top bits
