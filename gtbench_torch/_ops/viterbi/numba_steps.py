"""Compile a grammar's Viterbi step to vector code, with one SIMD lane for each automaton state.

LLVM is called directly, for ten times the speed of plain Numba. The shuffles are constants of the grammar, which Numba
would take seconds to compile in, and could not cache. The code has no data-dependent branch, so its run time does not
depend on the scores or the DNA.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from ..numba_intrinsics import emit_broadcast, emit_shuffle
from .segments import SEQUENCE_START
from .types import ANY_BASE, FLOOR, SCALE, BaseKind, Grammar

#: The rows of the carried vectors. The last three repeat for each donor class. `INTRON_MIN_LENGTH` and the delay line
#: are stored minus `INSIDE`, the running sum of that kind's scores, so a step adds to neither.
EXON, EXON_BEFORE_DONOR, ACCEPTOR_LAST, INSIDE, DONOR_FIRST, INTRON_MIN_LENGTH, ACCEPTOR_FIRST = range(7)
#: The first bit planes of a position's backpointers, with one bit for each automaton state. See `get_plane_count`.
EXON_IS_SPLICED, BEFORE_DONOR_IS_SPLICED, FIRST_SOURCE_PLANE = range(3)

_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_FLOAT = ir.FloatType()
_LOCK = threading.Lock()
_ARGUMENT_COUNT = 11
#: Adding this rounds half to even, and leaves the integer in the low bits.
_ROUNDER = 1.5 * 2**23 / SCALE
ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))


def get_negative_infinity(bit_width: int) -> int:
    """Return the path score of an unreachable state, for integers of `bit_width` bits.

    It is far from overflow, and from the reachable path scores, whose magnitude is below ``2 ** (bit_width - 3)``.
    """
    return -(5 << bit_width - 4)


def get_lane_count(grammar: Grammar) -> int:
    """Return the number of SIMD lanes for `grammar`: its automaton size, rounded up to a power of two."""
    return max(1 << (grammar.automaton_size - 1).bit_length(), 8)


def get_plane_count(grammar: Grammar) -> int:
    """Return the number of bit planes in one position's backpointers for `grammar`.

    After the first two, the planes hold: for each source of ``plain`` and of ``spliced`` but the first, whether it
    exceeds all earlier sources; for each donor class, whether ``intron_min_length`` came from the delay line; for each
    donor class but the first, whether its ``acceptor_first`` exceeds all earlier ones.
    """
    return FIRST_SOURCE_PLANE + 2 * (len(grammar.sources) - 1) + 2 * len(grammar.donors) - 1


class CompiledSteps(NamedTuple):
    """A grammar's step as machine code at `address`.

    Its arguments are ``scores, bases, count, carried, delay_line, slot, min_intron_interior, backpointers, bias,
    gene_penalty, intron_penalty``. It reads ``count`` positions of dense float32 scores and ``count + 1`` bases, and
    returns whether a score was NaN. ``bias`` is the address of `get_vector_length` int32 values.
    """

    address: int
    engine: Any  # the LLVM engine, which keeps the machine code allocated


_compiled: dict[object, CompiledSteps] = {}


def compile_steps(grammar: Grammar, bit_width: int, reads_gaps: bool = False) -> CompiledSteps:
    """Return the compiled step of `grammar` for path scores of `bit_width` bits.

    Grammars that differ only in bias, penalties and lengths share one. With `reads_gaps`, the step reads the gaps and
    bases of a `Segment`.
    """
    tables = grammar.sources, grammar.allowed, grammar.ids, grammar.possible, grammar.donors, grammar.acceptors
    key = bit_width, reads_gaps, grammar.classes, *((table.shape, table.tobytes()) for table in tables)
    with _LOCK:
        if key not in _compiled:
            _compiled[key] = compile_module(_StepCompiler(grammar, bit_width, reads_gaps).module)
        return _compiled[key]


@intrinsic
def call_steps(_typing: Any, _address: Any, _arguments: Any) -> Any:
    """From a kernel, call the `CompiledSteps` at `_address` with the tuple `_arguments`."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        int64 = ir.IntType(64)
        steps = builder.inttoptr(args[0], ir.FunctionType(int64, [int64] * _ARGUMENT_COUNT).as_pointer())
        return builder.call(steps, [builder.extract_value(args[1], index) for index in range(_ARGUMENT_COUNT)])

    return types.int64(types.int64, types.UniTuple(types.int64, _ARGUMENT_COUNT)), generate


def compile_module(module: ir.Module) -> CompiledSteps:
    """Compile a `module` whose function came from `make_function`."""
    with global_compiler_lock:  # LLVM takes one thread at a time, and Numba may be using it
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=3, jit=True
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        engine.finalize_object()
        return CompiledSteps(engine.get_function_address("steps"), engine)


class _StepCompiler:
    """Builds the LLVM `module` of a grammar: one function that loops over positions."""

    def __init__(self, grammar: Grammar, bit_width: int, reads_gaps: bool) -> None:
        self.grammar = grammar
        self.width = get_lane_count(grammar)
        self.reads_gaps = reads_gaps
        self.score_type = ir.IntType(bit_width)
        self.vector_type = ir.VectorType(self.score_type, self.width)
        self.negative_infinity = self.vector_type(get_negative_infinity(bit_width))
        function = make_function()
        self.module = function.module
        entry, loop, exit_block = (function.append_basic_block() for _ in range(3))
        self.builder = builder = ir.IRBuilder(entry)
        scores, bases, count, carried, delay_line, slot, min_intron_interior, backpointers, bias, *penalties = (
            function.args
        )
        integers = ir.VectorType(_INT32, get_vector_length(grammar.classes))
        # Each step subtracts the rounding constant anyway, so adding the bias to it takes no instruction.
        rounder = integers(0 if reads_gaps else ROUNDER_BITS)
        self.offsets = builder.sub(builder.load(emit_pointer(builder, bias, _INT64(0), integers), align=1), rounder)
        row_count = DONOR_FIRST + 3 * len(grammar.donors)
        pointers = [emit_pointer(builder, carried, _INT64(row), self.vector_type) for row in range(row_count)]
        self.gene_penalty, self.intron_penalty = (
            emit_broadcast(builder, penalty, self.vector_type) for penalty in penalties
        )
        initial = [
            _INT64(0),
            slot,
            _make_empty_nan_flags(grammar),
            *(builder.load(pointer, align=1) for pointer in pointers),
        ]
        builder.branch(loop)

        builder.position_at_end(loop)
        position, slot, has_nan, *before = variables = [builder.phi(value.type) for value in initial]
        nan, after, bit_planes = self._emit_step(scores, bases, position, delay_line, slot, before)
        word = ir.IntType(self.width)
        for plane, flags in enumerate(bit_planes):
            index = builder.add(builder.mul(position, _INT64(len(bit_planes))), _INT64(plane))
            builder.store(builder.bitcast(flags, word), emit_pointer(builder, backpointers, index, word), align=1)
        position = builder.add(position, _INT64(1))
        slot = builder.add(slot, _INT64(1))
        has_nan = builder.or_(has_nan, nan)
        slot = builder.select(builder.icmp_signed("==", slot, min_intron_interior), _INT64(0), slot)
        for variable, initial_value, next_value in zip(
            variables, initial, [position, slot, has_nan, *after], strict=True
        ):
            variable.add_incoming(initial_value, entry)
            variable.add_incoming(next_value, loop)
        builder.cbranch(builder.icmp_signed("<", position, count), loop, exit_block)

        builder.position_at_end(exit_block)
        for value, pointer in zip(after, pointers, strict=True):
            builder.store(value, pointer, align=1)
        builder.ret(emit_any(builder, has_nan))

    def _emit_step(self, scores: Any, bases: Any, position: Any, delay_line: Any, slot: Any, before: list[Any]) -> Any:
        """Emit one step of the recurrence. Return the NaN flags, the updated vectors and the backpointer planes."""
        builder = self.builder
        grammar = self.grammar
        base, next_base = (
            builder.zext(builder.load(emit_pointer(builder, bases, builder.add(position, _INT64(k)), _INT8)), _INT64)
            for k in (0, 1)
        )
        if self.reads_gaps:
            biased = builder.sub(self.offsets, _emit_gaps(builder, grammar.classes, scores, position))
            nan = _make_empty_nan_flags(grammar)
            base = builder.and_(base, _INT64(SEQUENCE_START - 1))
            next_base = builder.select(
                builder.icmp_signed("<", next_base, _INT64(SEQUENCE_START)), next_base, _INT64(ANY_BASE)
            )
        else:
            rounded, nan = emit_rounded_scores(builder, grammar.classes, scores, position)
            biased = builder.add(rounded, self.offsets)
        pair = builder.add(builder.mul(base, _INT64(ANY_BASE + 1)), next_base)

        @functools.cache
        def emit_best_score(ids: tuple[tuple[int, ...], ...]) -> Any:
            """Emit the maximum of the biased scores over `ids`, which has one id for each lane in each row."""
            best = functools.reduce(
                self._emit_max, (self._emit_shuffle(biased, column) for column in dict.fromkeys(ids))
            )
            return best if best.type == self.vector_type else builder.sext(best, self.vector_type)

        def add_emission(path_scores: Any, kind: BaseKind) -> Any:
            """Emit `path_scores` plus the emission score of `kind`."""
            path_scores = builder.add(path_scores, emit_best_score(tuple(map(tuple, grammar.ids[kind].T.tolist()))))
            is_exonic = BaseKind.PLAIN < kind < BaseKind.DONOR  # intronic kinds are masked through `exon_before_donor`
            return (
                builder.select(self._make_lane_mask(grammar.possible[kind]), path_scores, self.negative_infinity)
                if is_exonic
                else path_scores
            )

        def emit_transitions(path_scores: Any, has_penalty: bool) -> tuple[Any, list[Any]]:
            """Emit the best of `path_scores` among each automaton state's sources, and its backpointers."""
            terms = []
            for k, sources in enumerate(grammar.sources):
                term = self._emit_shuffle(path_scores, sources.tolist())
                if has_penalty and (starts_gene := (sources == 0) & grammar.allowed[ANY_BASE, k])[1:].any():
                    starts_gene[0] = False
                    term = builder.sub(
                        term, builder.select(self._make_lane_mask(starts_gene), self.gene_penalty, self.vector_type(0))
                    )
                terms.append(
                    builder.select(
                        self._emit_mask_lookup(f"allowed{k}", grammar.allowed[:, k], base), term, self.negative_infinity
                    )
                )
            return self._emit_argmax(terms)

        def mask_by_motif(name: str, motifs: np.ndarray, path_scores: Any) -> Any:
            """Emit `path_scores` if this base and the next are in `motifs`, and else negative infinity."""
            table = np.repeat(motifs.reshape(-1, 1), self.width, axis=1)
            return builder.select(self._emit_mask_lookup(name, table, pair), path_scores, self.negative_infinity)

        plain, plain_planes = emit_transitions(before[EXON], has_penalty=True)
        spliced, spliced_planes = emit_transitions(before[ACCEPTOR_LAST], has_penalty=False)
        exon, exon_planes = self._emit_argmax(
            [add_emission(plain, BaseKind.PLAIN), add_emission(spliced, BaseKind.AFTER)]
        )
        exon_before_donor, before_donor_planes = self._emit_argmax(
            [add_emission(plain, BaseKind.BEFORE), add_emission(spliced, BaseKind.BETWEEN)]
        )
        inside = add_emission(before[INSIDE], BaseKind.INSIDE)
        donor_class_count = len(grammar.donors)
        next_donor_first = builder.sub(add_emission(before[EXON_BEFORE_DONOR], BaseKind.DONOR), self.intron_penalty)
        introns = []
        min_length_planes = []
        for donor_class in range(donor_class_count):
            donor_first, intron_min_length, _ = before[DONOR_FIRST + 3 * donor_class :][:3]
            slot_pointer = emit_pointer(
                builder,
                delay_line,
                builder.add(builder.mul(slot, _INT64(donor_class_count)), _INT64(donor_class)),
                self.vector_type,
            )
            next_min_length, bit_planes = self._emit_argmax([intron_min_length, builder.load(slot_pointer, align=1)])
            builder.store(builder.sub(add_emission(donor_first, BaseKind.SECOND), inside), slot_pointer, align=1)
            acceptor_first = add_emission(builder.add(intron_min_length, before[INSIDE]), BaseKind.SECOND_LAST)
            introns += [
                mask_by_motif(f"donors{donor_class}", grammar.donors[donor_class], next_donor_first),
                next_min_length,
            ]
            introns.append(mask_by_motif(f"acceptors{donor_class}", grammar.acceptors[donor_class], acceptor_first))
            min_length_planes += bit_planes
        acceptor_first, donor_class_planes = self._emit_argmax(before[ACCEPTOR_FIRST::3])
        all_planes = [
            *exon_planes,
            *before_donor_planes,
            *plain_planes,
            *spliced_planes,
            *min_length_planes,
            *donor_class_planes,
        ]
        return (
            nan,
            [exon, exon_before_donor, add_emission(acceptor_first, BaseKind.ACCEPTOR), inside, *introns],
            all_planes,
        )

    def _emit_argmax(self, terms: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Emit the first maximum of `terms`, and for each later term the lanes in which it exceeds all earlier ones."""
        best = terms[0]
        bit_planes = []
        for term in terms[1:]:
            bit_planes.append(self.builder.icmp_signed(">", term, best))
            best = self._emit_max(best, term)
        return best, bit_planes

    def _emit_max(self, left: Any, right: Any) -> Any:
        name = f"llvm.smax.v{left.type.count}i{left.type.element.width}"
        max_function = self.module.declare_intrinsic(name, (), ir.FunctionType(left.type, [left.type] * 2))
        return self.builder.call(max_function, [left, right])

    def _emit_shuffle(self, values: Any, lanes: Sequence[int]) -> Any:
        """Emit a shuffle that selects `lanes` of `values`, padded to the vector width."""
        padded = [*lanes, *[0] * (self.width - len(lanes))]
        return emit_shuffle(self.builder, (values, values), padded)

    def _make_lane_mask(self, flags: np.ndarray) -> Any:
        """Return `flags` as a constant mask, padded to the vector width."""
        return ir.VectorType(ir.IntType(1), self.width)([*map(int, flags), *[0] * (self.width - len(flags))])

    def _emit_mask_lookup(self, name: str, table: np.ndarray, row: Any) -> Any:
        """Emit a load of `row` of the boolean `table` as a lane mask. `name` identifies the table's constant."""
        word = ir.IntType(self.width)
        if name not in self.module.globals:
            words = ir.ArrayType(word, len(table))([sum(1 << int(k) for k in np.flatnonzero(flags)) for flags in table])
            constant = ir.GlobalVariable(self.module, words.type, name)
            constant.initializer = words
            constant.global_constant = True
            constant.linkage = "private"
        loaded = self.builder.load(self.builder.gep(self.module.globals[name], [_INT64(0), row]))
        return self.builder.bitcast(loaded, ir.VectorType(ir.IntType(1), self.width))


def make_function() -> ir.Function:
    """Return an empty function that `call_steps` can call, in a new module."""
    module = ir.Module()
    module.triple = binding.get_process_triple()
    return ir.Function(module, ir.FunctionType(_INT64, [_INT64] * _ARGUMENT_COUNT), "steps")


def _emit_gaps(builder: Any, class_count: int, gaps: Any, position: Any) -> Any:
    """Load the int16 `gaps` of one position as a vector of int32, and read nothing beyond them."""
    short = ir.IntType(16)
    length = get_vector_length(class_count)
    pointer = emit_pointer(builder, gaps, builder.mul(position, _INT64(class_count)), short)
    values = builder.load(builder.bitcast(pointer, ir.VectorType(short, class_count).as_pointer()), align=1)
    padded = emit_shuffle(builder, (values, values), [lane if lane < class_count else 0 for lane in range(length)])
    return builder.zext(padded, ir.VectorType(_INT32, length))


def emit_rounded_scores(builder: Any, class_count: int, scores: Any, position: Any) -> tuple[Any, Any]:
    """Emit the quantized `scores` at `position`, each plus `ROUNDER_BITS`, and the flags of those that are NaN."""
    vector_length = get_vector_length(class_count)
    floats = ir.VectorType(_FLOAT, vector_length)
    pointer = builder.bitcast(
        emit_pointer(builder, scores, builder.mul(position, _INT64(class_count)), _FLOAT), floats.as_pointer()
    )
    # The caller guarantees that a full vector can be read.
    is_class = ir.VectorType(ir.IntType(1), vector_length)([channel < class_count for channel in range(vector_length)])
    values = builder.select(is_class, builder.load(pointer, align=1), floats(float("-inf")))
    maximum = values
    for distance in (vector_length >> shift for shift in range(1, vector_length.bit_length())):
        other = emit_shuffle(builder, (maximum, maximum), [k ^ distance for k in range(vector_length)])
        maximum = builder.select(builder.fcmp_ordered(">", maximum, other), maximum, other)
    difference = builder.fsub(values, maximum)
    # Infinity minus infinity is NaN, which this turns into 0.
    difference = builder.select(builder.fcmp_ordered("<", difference, floats(0.0)), difference, floats(0.0))
    difference = builder.select(builder.fcmp_ordered(">", difference, floats(-FLOOR)), difference, floats(-FLOOR))
    bits = builder.bitcast(builder.fadd(difference, floats(_ROUNDER)), ir.VectorType(_INT32, vector_length))
    return bits, builder.fcmp_unordered("uno", values, values)


def _make_empty_nan_flags(grammar: Grammar) -> Any:
    """Return a vector of NaN flags that are all False."""
    return ir.VectorType(ir.IntType(1), get_vector_length(grammar.classes))(False)


def emit_any(builder: Any, flags: Any) -> Any:
    """Emit whether any of `flags` is set, as an int64."""
    bits = builder.bitcast(flags, ir.IntType(flags.type.count))
    return builder.zext(builder.icmp_unsigned("!=", bits, bits.type(0)), _INT64)


def emit_pointer(builder: Any, address: Any, index: Any, element_type: ir.Type) -> Any:
    """Emit a pointer to element `index` of the array of `element_type` at `address`."""
    return builder.gep(builder.inttoptr(address, element_type.as_pointer()), [index])


def get_vector_length(class_count: int) -> int:
    """Return how many scores are loaded at each position."""
    return max(1 << (class_count - 1).bit_length(), 4)
