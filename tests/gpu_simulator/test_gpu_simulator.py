"""Small kernels: correct ones must give torch's results and exact counts, and seeded bugs must be detected."""

import os
import warnings

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.runtime.errors import PTXASError

from . import BadAccess, CompilerWarning, Deadlock, Race, Unsupported, simulated_gpu


@triton.jit
def add_vectors(a, b, out, size, shift, TILE: tl.constexpr):
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(
        out + offsets,
        tl.load(a + offsets + shift, mask=offsets < size) + tl.load(b + offsets, mask=offsets < size),
        mask=offsets < size,
    )


@triton.jit
def apply_integer_operations(a, b, out, TILE: tl.constexpr):
    offsets = tl.arange(0, TILE)
    x = tl.load(a + offsets)
    y = tl.load(b + offsets)
    results = x // y, x % y, x // 7, x * y, x >> (y & 7), tl.cumsum(x), tl.max(x) + y, tl.sort(x), tl.flip(x, 0)
    for row in tl.static_range(len(results)):
        tl.store(out + row * TILE + offsets, results[row])


@triton.jit
def transpose_and_argmax(scores, transposed, argmax_indices, N: tl.constexpr):
    offsets = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    tile = tl.load(scores + offsets)
    tl.store(transposed + offsets, tl.trans(tile))
    tl.store(argmax_indices + tl.arange(0, N), tl.argmax(tile.to(tl.float32), 1))


@triton.jit
def sum_first_rows(values, total, ATOMIC: tl.constexpr):
    partial_sum = 0
    for row in range(tl.program_id(0)):  # the iteration count differs between blocks
        partial_sum += tl.sum(tl.load(values + row * 128 + tl.arange(0, 128)))
    if ATOMIC:
        tl.atomic_add(total, partial_sum, sem="relaxed")
    else:
        tl.store(total, partial_sum)


@triton.jit
def reverse_in_place(values, out, BARRIER: tl.constexpr):
    offsets = tl.arange(0, 128)
    tl.store(values + offsets, offsets)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + offsets, tl.load(values + 127 - offsets))


@triton.jit
def compute_sine(values):
    tl.store(
        values, tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=r,r", [tl.load(values)], tl.float32, True, 1)
    )


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # or Triton 3.9 warns that its default has changed
    torch.manual_seed(0)
    with simulated_gpu() as simulator:
        yield simulator


def test_results_and_counts(gpu):
    a, b, out = torch.randn(3, 4096)
    add_vectors[(8,)](a, b, out, 4096, 0, TILE=512)
    (launch,) = gpu.launches
    assert torch.equal(out, a + b)
    assert (launch.sectors_read, launch.sectors_written, launch.distinct_sectors_read) == (1024, 512, 1024)
    assert launch.warp_instructions == 8 * 4 * launch.max_warp_instructions
    assert (launch.registers > 0, launch.spill_bytes, launch.atomics) == (True, 0, 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_integer_operations_match_torch(dtype):
    limit = torch.iinfo(dtype).max
    a = torch.randint(-limit, limit, (256,), dtype=dtype)
    b = torch.randint(-99, 99, (256,), dtype=dtype) | 1
    out = torch.zeros(9, 256, dtype=dtype)
    apply_integer_operations[(1,)](a, b, out, TILE=256)
    quotients = [a.div(b, rounding_mode="trunc"), a.fmod(b), a.div(7, rounding_mode="trunc")]
    other_results = [a * b, a >> (b & 7), a.cumsum(0).to(dtype), a.max() + b, a.sort()[0], a.flip(0)]
    assert torch.equal(out, torch.stack(quotients + other_results))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_floats_and_layouts(dtype):
    scores = torch.randn(32, 32).to(dtype)
    transposed = torch.zeros(32, 32, dtype=dtype)
    argmax_indices = torch.zeros(32).long()
    transpose_and_argmax[(1,)](scores, transposed, argmax_indices, N=32)
    assert torch.equal(transposed, scores.T) and torch.equal(argmax_indices, scores.argmax(1))


def test_atomics_are_no_race(gpu):
    values = torch.randint(9, (70, 128), dtype=torch.int32)
    total = torch.zeros(1, dtype=torch.int32)
    sum_first_rows[(70,)](values, total, ATOMIC=True)
    assert total == sum(values[:block].sum() for block in range(70))
    assert gpu.launches[0].atomics == gpu.launches[0].max_atomics_per_sector == 70


def test_seeded_race_of_two_writes():
    with pytest.raises(Race, match="blocks race on `total`"):
        sum_first_rows[(2,)](torch.zeros(128, dtype=torch.int32), torch.zeros(1, dtype=torch.int32), ATOMIC=False)


def test_seeded_race_of_a_write_and_a_read():
    values = torch.zeros(2048)
    add_vectors[(2,)](values, values, values, 1024, 0, TILE=512)  # in place, each block on its own part
    with pytest.raises(Race, match=r"blocks race .* and the read"):
        add_vectors[(2,)](values, values, values, 1024, 512, TILE=512)


def test_seeded_race_of_warps():
    values, out = torch.zeros(2, 128, dtype=torch.int32)
    reverse_in_place[(1,)](values, out, BARRIER=True)
    with pytest.raises(Race, match="warps of one block"):
        reverse_in_place[(1,)](values, out, BARRIER=False)


@pytest.mark.parametrize("shift", [-1, 1])
def test_seeded_access_out_of_bounds(shift):
    b, a, out = torch.zeros(3, 100)  # the out-of-bounds element is valid memory of another argument
    with pytest.raises(BadAccess, match="outside `a`"):
        add_vectors[(1,)](a, b, out, 100, shift, TILE=128)


def test_unknown_instruction():
    with pytest.raises(Unsupported, match="sin.approx"):
        compute_sine[(1,)](torch.zeros(1))


@triton.jit
def run_assembly(a, b, out, TEXT: tl.constexpr):
    offsets = tl.arange(0, 128)
    operands = [tl.load(a + offsets), tl.load(b + offsets), a + offsets]
    tl.store(out + offsets, tl.inline_asm_elementwise(TEXT, "=r,r,r,l", operands, tl.int32, False, 1))


def test_inline_assembly():
    reference_functions = {
        "popc.b32 $0, $1;": lambda a, b: a.bit_count(),
        "clz.b32 $0, $1;": lambda a, b: 32 - a.bit_length(),
        "brev.b32 $0, $1;": lambda a, b: int(f"{a:032b}"[::-1], 2),
        "bfind.u32 $0, $1;": lambda a, b: a.bit_length() - 1,
        "bfind.s32 $0, $1;": lambda a, b: (a ^ -(a >> 31) % 2**32).bit_length() - 1,
        "bfind.shiftamt.u32 $0, $1;": lambda a, b: 32 - a.bit_length() if a else -1,
        "bfi.b32 $0, $1, $2, 4, 8;": lambda a, b: b & ~0xFF0 | a << 4 & 0xFF0,
        "prmt.b32 $0, $1, $2, 0x5410;": lambda a, b: a & 0xFFFF | b << 16,
        "prmt.b32 $0, $1, $2, 0x4C03;": lambda a, b: a >> 24 | (a & 255) << 8 | (b >> 7 & 1) * 0xFF0000 | b << 24,
        "lop3.b32 $0, $1, $2, 255, 0xEA;": lambda a, b: a & b | 255,
        "ld.volatile.global.b32 $0, [$3];": lambda a, b: a,
        "{ .reg .pred p; setp.lt.u32 p, $1, $2; mov.b32 $0, 7; @p ld.global.nc.b32 $0, [$3 + 0]; }": (
            lambda a, b: a if a < b else 7
        ),
        "{ .reg .b32 p, t<2>; not.b32 p, $1; { .reg .b32 p; mov.b32 p, $2; mov.b32 t1, p; } sub.s32 $0, p, t1; }": (
            lambda a, b: ~a - b
        ),
    }
    a, b = torch.randint(2**32, (2, 128)) >> torch.randint(33, (2, 128))
    a[:3] = torch.tensor([0, 2**32 - 1, 2**31])
    for text, reference_function in reference_functions.items():
        run_assembly[(1,)](a.int(), b.int(), out := torch.empty(128, dtype=torch.int32), TEXT=text)
        actual = out.long() % 2**32
        assert actual.tolist() == [
            reference_function(*pair) % 2**32 for pair in zip(a.tolist(), b.tolist(), strict=True)
        ], text


@pytest.mark.parametrize(("kind", "dtype"), [("f32", torch.float32), ("f16x2", torch.half), ("bf16x2", torch.bfloat16)])
def test_maximum_with_and_without_nan(kind, dtype):
    a, b, *_ = both = torch.randn(2, 512 // dtype.itemsize).to(dtype)
    both[torch.rand(both.shape) < 0.3] = torch.nan
    out = torch.empty_like(both)
    for row, text in zip(out, (f"max.NaN.{kind} $0, $1, $2;", f"max.{kind} $0, $1, $2;"), strict=True):
        run_assembly[(1,)](*(tensor.view(torch.int32) for tensor in (a, b, row)), TEXT=text)
    torch.testing.assert_close(out, torch.stack([a.maximum(b), a.fmax(b)]), rtol=0, atol=0, equal_nan=True)


@triton.jit
def compute_cumsum(values):
    offsets = tl.arange(0, 8192)
    tl.store(values + offsets, tl.cumsum(tl.load(values + offsets), 0))


@pytest.mark.any_triton
def test_seeded_spill(gpu):
    for registers in (255, 32):
        compute_cumsum[(1,)](torch.ones(8192, dtype=torch.int32), maxnreg=registers)
    assert [launch.spill_bytes > 0 for launch in gpu.launches] == [False, True]


@pytest.mark.any_triton
def test_seeded_warning_of_ptxas():
    with pytest.raises(PTXASError, match="register count of 8 to lower bound"):
        compute_cumsum[(1,)](torch.ones(8192, dtype=torch.int32), maxnreg=8)


@pytest.mark.any_triton
@pytest.mark.parametrize(
    "emit_warning", [warnings.warn, lambda text: os.write(2, text.encode())], ids=["Python", "stderr"]
)
def test_seeded_warning_of_the_compiler(emit_warning):
    kernel = triton.jit(compute_cumsum.fn)
    kernel.add_pre_run_hook(lambda *_, **__: emit_warning("take care"))
    with pytest.raises(CompilerWarning, match="compute_cumsum warned:\ntake care"):
        kernel[(1,)](torch.ones(8192, dtype=torch.int32), maxnreg=255)


def test_new_buffers_hold_poison_pattern():
    template = torch.zeros(5000, dtype=torch.uint8)
    new_buffers = torch.empty(5000, dtype=torch.uint8), torch.empty_like(template), template.new_empty(5000)
    assert all(torch.equal(tensor, torch.empty_strided((5000,), (1,), dtype=torch.uint8)) for tensor in new_buffers)
    assert new_buffers[0].all()


def test_nested_simulator_and_execute_flag(gpu):
    a = torch.ones(512)
    out = torch.zeros(512)
    with simulated_gpu(capability=80, execute=False) as inner:
        add_vectors[(1,)](a, a, out, 512, 0, TILE=512)
        assert not out.any() and not inner.launches and not hasattr(torch.empty, "__wrapped__")
        inner.execute = True
        assert ".target sm_80" in add_vectors[(1,)](a, a, out, 512, 0, TILE=512).asm["ptx"]
    assert ".target sm_90" in add_vectors[(1,)](a, out, out, 512, 0, TILE=512).asm["ptx"]
    assert (out == 3).all() and len(inner.launches) == len(gpu.launches) == 1


@triton.jit
def exchange_in_shared_memory(out, TEXT: tl.constexpr):
    offsets = tl.arange(0, 128)
    total = tl.sum(offsets)  # makes Triton allocate shared memory
    tl.debug_barrier()
    tl.store(out + offsets, total + tl.inline_asm_elementwise(TEXT, "=r,r", [offsets], tl.int32, False, 1))


@pytest.mark.parametrize(("writer", "reader"), [(0, 127), (127, 0), (40, 64)])
def test_seeded_race_in_shared_memory(writer, reader):
    def make_assembly(barrier):
        return (
            f"{{ .reg .pred p; setp.eq.s32 p, $1, {writer}; @p st.shared.b32 [global_smem], 5; {barrier}"
            f"setp.eq.s32 p, $1, {reader}; mov.b32 $0, 0; @p ld.shared.b32 $0, [global_smem]; }}"
        )

    out = torch.empty(128, dtype=torch.int32)
    exchange_in_shared_memory[(1,)](out, TEXT=make_assembly("bar.sync 0;"))
    assert torch.equal(out - sum(range(128)), (torch.arange(128) == reader).int() * 5)
    with pytest.raises(Race, match="warps of one block race on `shared memory`"):
        exchange_in_shared_memory[(1,)](out, TEXT=make_assembly(""))


@triton.jit
def increment_counter(counter, out, TEXT: tl.constexpr):
    offsets = tl.program_id(0) * 128 + tl.arange(0, 128)
    if tl.program_id(0) % 3 == 0:
        return
    tl.inline_asm_elementwise(TEXT, "=r,r", [tl.arange(0, 128)], tl.int32, False, 1)
    tl.store(out + offsets, tl.atomic_add(counter + offsets * 0, 1, sem="relaxed"))


def test_atomics_return_old_values_and_blocks_exit_early():
    counter = torch.zeros(1, dtype=torch.int32)
    out = torch.full((3, 3, 128), -1, dtype=torch.int32)
    increment_counter[(9,)](counter, out, TEXT="mov.b32 $0, $1;")
    assert (out[:, 0] == -1).all() and sorted(out[:, 1:].flatten().tolist()) == list(range(6 * 128))


def test_seeded_deadlock():
    text = "{ .reg .pred p; mov.b32 $0, 0; setp.lt.s32 p, $1, 64; @p bar.sync 0; @!p bar.sync 0; }"
    with pytest.raises(Deadlock, match="not all threads"):
        increment_counter[(2,)](torch.zeros(1, dtype=torch.int32), torch.zeros(256, dtype=torch.int32), TEXT=text)


def test_seeded_misaligned_access():
    a, out = torch.zeros(2, 129, dtype=torch.int32)
    with pytest.raises(BadAccess, match="misaligned"):
        run_assembly[(1,)](a, a, out, TEXT="ld.global.b32 $0, [$3 + 2];")
