"""Run a launch: blocks in shuffled order, a group at a time, with one NumPy element for each thread."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from .errors import BadAccess, Deadlock, LaunchError, Unsupported
from .instructions import ALL_THREADS, get_bit_width
from .memory import REGION_BITS, SECTOR_BITS, WARP_BITS, Access, Region, drop_adjacent_duplicates
from .parse import Address, Instruction, Operand
from .steps import BARRIERS, EXITS, Code

MAX_LOCKSTEP_THREADS = 16_384
MAX_STEPS = 20_000_000  # instructions per group, after which a loop counts as infinite
POISON_VALUE = 0xA5A5A5A5A5A5A5A5  # the initial content of registers and shared memory


@dataclasses.dataclass
class Launch:
    """The counts of one launch. Instructions are PTX, not machine code."""

    name: str
    grid: tuple[int, int, int]
    threads: int
    registers: int
    spill_bytes: int  # the stack frame of a thread, if any instruction uses it
    shared_bytes: int
    warp_instructions: int = 0
    max_warp_instructions: int = 0  # the maximum instruction count of one warp
    max_block_barriers: int = 0  # of one block
    atomics: int = 0  # on global memory, one for each thread
    # The rest are None where sectors are not counted.
    sectors_read: int | None = None  # summed over the requests of each warp, as L1 sees them
    sectors_written: int | None = None
    distinct_sectors_read: int | None = None  # over the launch: a lower bound of the memory traffic
    distinct_sectors_written: int | None = None
    max_atomics_per_sector: int | None = None


def run_launch(
    code: Code,
    arguments: dict[str, int],
    regions: list[Region],
    launch: Launch,
    rng: np.random.Generator,
    sectors: bool,
) -> None:
    """Execute `code` on `regions`, and fill in the counts of `launch`."""
    if sectors:
        launch.sectors_read = launch.sectors_written = 0
    order = rng.permutation(math.prod(launch.grid))
    group_size = max(MAX_LOCKSTEP_THREADS // launch.threads, 1)
    with np.errstate(all="ignore"):
        for group_start in range(0, len(order), group_size):
            Blocks(code, arguments, regions, launch, order[group_start : group_start + group_size]).run()
    for region in regions:
        region.check_block_races(_get_block_index_bits(launch))
    if sectors:
        launch.distinct_sectors_read = sum(region.count_distinct_sectors("read") for region in regions)
        launch.distinct_sectors_written = sum(region.count_distinct_sectors("write", "atomic") for region in regions)
        launch.max_atomics_per_sector = max((region.max_atomics_per_sector() for region in regions), default=0)


def _get_block_index_bits(launch: Launch) -> int:
    return math.prod(launch.grid).bit_length()


#: For each PTX type: the NumPy type in which its values are computed, and the one in which a register holds them.
_DTYPES = {
    f"{letter}{8 * size}": (np.dtype(f"{compute_dtype}{size}"), np.dtype(f"u{size}"))
    for letter, compute_dtype in zip("bsuf", "uiuf", strict=True)
    for size in (1, 2, 4, 8)[letter == "f" :]
} | {"pred": (np.dtype(bool), np.dtype(bool)), "bf16": (np.dtype("f4"), np.dtype("u2"))}


class Blocks:
    """A group of blocks in lockstep. Where threads diverge, those of the lowest rank run first, so that they
    reconverge.

    No array of the threads' state is modified in place, so registers and the access log can share them.
    """

    def __init__(self, code: Code, arguments: dict[str, int], regions: list[Region], launch: Launch, ids) -> None:
        self.code = code
        self.arguments = arguments
        self.regions = regions
        self.launch = launch
        self.types = code.kernel.register_types
        self.temporaries = code.temporaries
        self.index = np.arange(len(ids) * launch.threads)
        slot, thread = np.divmod(self.index, launch.threads)
        self.warp_keys = self.index // 32 << REGION_BITS
        self.accessor_ids = ids[slot] << WARP_BITS | thread // 32  # see `Access`
        self.epoch_shift = WARP_BITS + _get_block_index_bits(launch)
        shared_stride = -(-launch.shared_bytes // 16) * 16
        shared = np.full(len(ids) * shared_stride, POISON_VALUE & 255, np.uint8)
        self.shared = Region("shared memory", shared, 0, launch.shared_bytes)
        self.shared_starts = slot * shared_stride

        special = {"%laneid": thread % 32, "%tid.x": thread, "%ntid.x": launch.threads, "global_smem": 0}
        for axis, block_indices, size in zip("xyz", np.unravel_index(ids, launch.grid, "F"), launch.grid, strict=True):
            special |= {f"%ctaid.{axis}": block_indices[slot], f"%nctaid.{axis}": size}
        self.registers = {name: np.full(len(self.index), value, np.uint32) for name, value in special.items()}
        self.constants: dict[tuple[int, str], np.ndarray] = {}
        self.sources: dict[tuple, tuple] = {}  # cached source threads of each shuffle, with its operands
        self.alive = self.active = np.ones(len(self.index), bool)
        self.instruction_counts = np.zeros(len(self.index) // 32, np.int64)  # by each warp
        self.ready = {0: self.alive}
        self.blocked_at_barrier = {}  # threads, by their next instruction
        self.is_converged = True  # no thread is on another path
        self.guarded = False
        self.text = ""  # the current instruction, for error messages

    def run(self) -> None:
        kernel = self.code.kernel
        steps = 0
        while self.ready:
            first = min(self.ready, key=self.code.ranks.__getitem__)
            path = self.ready.pop(first)
            if first < 0:  # no thread is left in this loop's body
                _enqueue_threads(self.ready, ~first, path)
                continue
            stop, control = self._run_until_branch(first, path)
            self.instruction_counts += (stop - first) * self._find_active_warps(path)
            if (steps := steps + stop - first) > MAX_STEPS:
                raise Deadlock(f"{kernel.name} is still running after {MAX_STEPS:,} instructions, at {self.text}")
            if control is None:
                self._schedule_threads(first, stop, path)
                continue
            taken = path if control.guard is None else path & self.get(control.guard, "pred")
            self._schedule_threads(first, stop, path & ~taken)
            if control.opcode in BARRIERS:
                if control.operands != [0]:
                    raise Unsupported(f"a barrier for part of a block: {control.text}")
                _enqueue_threads(self.blocked_at_barrier, stop, taken)
            elif control.opcode in EXITS:
                self._retire_threads(taken)
            else:
                self._take_branch(first, kernel.labels[control.operands[0]], taken)
            self._release_barriers()
        if self.blocked_at_barrier:
            barrier = kernel.instructions[min(self.blocked_at_barrier) - 1]
            raise Deadlock(f"not all threads of a block of {kernel.name} reach {barrier.text}")
        self.shared.check_warp_races()

    def _run_until_branch(self, program_counter: int, path: np.ndarray) -> tuple[int, Instruction | None]:
        """Run the threads in `path` from `program_counter` to a label, a branch, an exit, or a barrier that blocks."""
        self.is_converged = not self.ready and not self.blocked_at_barrier
        registers = self.registers
        arrivals = None
        while True:
            steps, control, program_counter = self.code.basic_blocks[program_counter]
            try:
                for handler, arguments, guard, self.text, last_uses in steps:
                    if guard is None:
                        self.active = path
                        self.guarded = False
                        handler(self, *arguments)
                    else:
                        self.active = path & self.get(guard, "pred")
                        if active_count := np.count_nonzero(self.active):
                            self.guarded = active_count < len(path)
                            handler(self, *arguments)
                    for name in last_uses:
                        registers.pop(name, None)
            except LaunchError as error:
                raise type(error)(f"{error}: {self.text} in {self.launch.name}") from None
            if control is None or control.opcode not in BARRIERS or control.guard or control.operands != [0]:
                return program_counter, control
            if arrivals is None:
                if (
                    not self.is_converged
                    and (path & ~self._select_complete_groups(self.launch.threads, path | ~self.alive)).any()
                ):
                    return program_counter, control
                arrivals = path.astype(np.int64) << self.epoch_shift
            if program_counter in self.ready:  # other threads reconverge here
                return program_counter, control
            self.accessor_ids = self.accessor_ids + arrivals

    @staticmethod
    def _find_active_warps(threads: np.ndarray) -> np.ndarray:
        return np.packbits(threads).view(np.uint32) != 0

    @staticmethod
    def _select_complete_groups(size: int, threads: np.ndarray) -> np.ndarray:
        """Return the mask of the warps or blocks of `size` threads that are completely contained in `threads`."""
        return threads.reshape(-1, size).all(1).repeat(size)

    def _schedule_threads(self, source: int, destination: int, threads: np.ndarray) -> None:
        ranks = self.code.ranks
        _enqueue_threads(
            self.ready,
            ~destination if ~destination in ranks and ranks[destination] <= ranks[source] else destination,
            threads,
        )

    def _take_branch(self, source: int, destination: int, threads: np.ndarray) -> None:
        instruction = self.code.kernel.instructions[destination]
        if instruction.opcode in EXITS and instruction.guard is None:  # retire now, so that the arrays can shrink
            self.instruction_counts += self._find_active_warps(
                threads & self._select_complete_groups(32, threads | ~self.alive)
            )
            self._retire_threads(threads)
        else:
            self._schedule_threads(source, destination, threads)

    def _release_barriers(self) -> None:
        for next_instruction in list(self.blocked_at_barrier):
            threads = self.blocked_at_barrier.pop(next_instruction)
            released = threads & self._select_complete_groups(self.launch.threads, threads | ~self.alive)
            self.accessor_ids = self.accessor_ids + (released.astype(np.int64) << self.epoch_shift)
            _enqueue_threads(self.ready, next_instruction, released)
            _enqueue_threads(self.blocked_at_barrier, next_instruction, threads & ~released)

    def _retire_threads(self, threads: np.ndarray) -> None:
        """End `threads`. Once a quarter of the blocks have finished, count them and remove them from every array."""
        self.alive = self.alive & ~threads
        launch = self.launch
        is_finished = self._select_complete_groups(launch.threads, ~self.alive)
        if 4 * np.count_nonzero(is_finished) < len(is_finished):
            return
        launch.warp_instructions += int(self.instruction_counts[is_finished[::32]].sum())
        launch.max_warp_instructions = max(launch.max_warp_instructions, int(self.instruction_counts.max()))
        launch.max_block_barriers = max(launch.max_block_barriers, int(self.accessor_ids.max()) >> self.epoch_shift)
        remaining_indices = np.flatnonzero(~is_finished)
        for arrays in (self.registers, self.ready, self.blocked_at_barrier):
            arrays.update({key: array[remaining_indices] for key, array in arrays.items()})
        self.alive = self.alive[remaining_indices]
        self.accessor_ids = self.accessor_ids[remaining_indices]
        self.shared_starts = self.shared_starts[remaining_indices]
        self.index = np.arange(len(remaining_indices))
        self.instruction_counts = self.instruction_counts[~is_finished[::32]]
        self.warp_keys = self.warp_keys[remaining_indices]
        self.constants = {}
        self.sources = {}

    def get(self, operand: Operand | np.ndarray, ptx_type: str) -> np.ndarray:
        """Return the value of `operand` in each thread as `ptx_type`. The caller must not modify the array."""
        compute_dtype, storage_dtype = _DTYPES[ptx_type]
        if type(operand) is str:
            if (raw := self.registers.get(operand)) is None:
                if operand[0] == "!":
                    return ~self.get(operand[1:], ptx_type)
                raw = self.get(POISON_VALUE, self._get_declared_type(operand))
        elif type(operand) is int:
            if (constant := self.constants.get((operand, ptx_type))) is None:
                single_value = self.get(
                    np.array([operand % (1 << 8 * storage_dtype.itemsize)], storage_dtype), ptx_type
                )
                constant = self.constants[operand, ptx_type] = np.ndarray(
                    len(self.index), compute_dtype, single_value, strides=(0,)
                )
            return constant
        else:
            raw = operand
        if raw.dtype is compute_dtype:
            return raw
        if raw.itemsize != storage_dtype.itemsize or ptx_type == "pred":
            raw = raw.astype(storage_dtype)
        return (raw.astype(np.uint32) << 16 if ptx_type == "bf16" else raw).view(compute_dtype)

    def put(self, name: str, values: np.ndarray, ptx_type: str) -> None:
        """Set the register `name` to `values` in the active threads. Signed values are sign-extended."""
        if name == "_":
            return
        if ptx_type == "bf16":
            raw = values.view(np.uint32)
            values = np.where(np.isnan(values), 0x7FFF, raw + 0x7FFF + (raw >> 16 & 1) >> 16).astype(np.uint16)
        storage_dtype = _DTYPES[self.types.get(name) or self._get_declared_type(name)][1]
        if values.dtype is not storage_dtype:
            if values.dtype.kind == "f":
                values = values.view(f"u{values.itemsize}")
            values = (
                values.view(storage_dtype)
                if values.itemsize == storage_dtype.itemsize
                else values.astype(storage_dtype)
            )
        if self.guarded or not (self.is_converged or name in self.temporaries):
            values = np.where(self.active, values, self.get(name, self._get_declared_type(name)))
        self.registers[name] = values

    def _get_declared_type(self, name: str) -> str:
        if (kind := self.types.get(name)) is None:
            raise Unsupported(f"unknown register or symbol {name}")
        return kind if kind == "pred" else f"b{get_bit_width(kind)}"

    def require_full_warps(self, member_mask: Operand) -> None:
        warps = np.packbits(self.active).view(np.int32)
        is_full_mask = member_mask in (-1, 0xFFFFFFFF) or (self.get(member_mask, "s32")[self.active] == -1).all()
        if not is_full_mask or np.count_nonzero(warps ^ warps >> 31):
            raise Unsupported("a warp-wide instruction in part of a warp")

    def access(self, space: str, kind: str, address: Address, width: int) -> list[tuple]:
        """Check, log and count an access. Return (data, threads, offsets) for each accessed region."""
        threads = ALL_THREADS if np.count_nonzero(self.active) == len(self.index) else self.active.nonzero()[0]
        if space == "shared":
            addresses = np.add(self.get(address.base, "s32")[threads], address.offset, dtype=np.int64)
            self.shared.record_access(
                Access(kind, width, addresses, self.accessor_ids[threads], self.text),
                int(addresses.min()),
                int(addresses.max()),
            )
            return [(self.shared.data, threads, addresses + self.shared_starts[threads])]
        addresses = self.get(address.base, "s64")[threads]
        accessed_regions = []
        low = int(addresses.min()) + address.offset
        high = int(addresses.max()) + address.offset
        first, last = (end + (1 << REGION_BITS - 1) >> REGION_BITS for end in (low, high))
        if first < 1 or last > len(self.regions):
            raise BadAccess("an address is far from every tensor")
        for region_id in range(first, last + 1):
            start = region_id << REGION_BITS
            region_threads = threads
            offsets = addresses + (address.offset - start)
            ends = (low - start, high - start)
            if first < last:
                is_in_region = offsets + (1 << REGION_BITS - 1) >> REGION_BITS == 0
                if not is_in_region.any():
                    continue
                region_threads = self.index[threads][is_in_region]
                offsets = offsets[is_in_region]
                ends = int(offsets.min()), int(offsets.max())
            region = self.regions[region_id - 1]
            region.record_access(Access(kind, width, offsets, self.accessor_ids[region_threads], self.text), *ends)
            self._count_access(kind, region_threads, offsets)
            accessed_regions.append((region.data, region_threads, offsets))
        return accessed_regions

    def _count_access(self, kind: str, threads: np.ndarray | slice, offsets: np.ndarray) -> None:
        if kind == "atomic":
            self.launch.atomics += len(offsets)
            return
        if self.launch.sectors_read is None:
            return
        # Adjacent threads usually share a sector, so removing adjacent duplicates first avoids most of the sorting.
        requests = drop_adjacent_duplicates(self.warp_keys[threads] | offsets >> SECTOR_BITS)
        if np.count_nonzero(requests[1:] < requests[:-1]):
            requests = drop_adjacent_duplicates(np.sort(requests))
        sectors = len(requests)
        if kind == "read":
            self.launch.sectors_read += sectors
        else:
            self.launch.sectors_written += sectors


def _enqueue_threads(paths: dict[int, np.ndarray], program_counter: int, threads: np.ndarray) -> None:
    if np.count_nonzero(threads):
        paths[program_counter] = paths[program_counter] | threads if program_counter in paths else threads
