"""Run a program on more runs than fit in memory, a page at a time.

A row of any table belongs to the page of the run that it was selected from. A page of a column is computed on demand,
from the pages of other columns that it needs, and kept in a bounded LRU cache. Scans and selections need a summary of
every page first, so there is one pass over the pages for each level of them, and a final one for the totals. Nothing is
flipped: the columns between two flips are computed *mirrored*, with their scans running backwards.
"""

from __future__ import annotations

import bisect
import functools
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from ..._limits import LIMITS
from ..runs import get_run_code, get_run_start, pack_run
from .columns import Column, ColumnTable, Program

CACHE_BYTES = 100_000_000
_BYTES_PER_ENTRY = 300

_ELEMENTWISE: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.floor_divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "min": np.minimum,
    "max": np.maximum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "not": np.logical_not,
}


class Pages:
    """A long table of runs, stored in at most one byte for each position.

    Each page holds either its packed runs or the code of each position, whichever is smaller.
    """

    def __init__(self) -> None:
        #: The index of each page's first run, followed by the total run count.
        self.bounds = [0]
        self._pages: list[tuple[int, np.ndarray]] = []

    def __len__(self) -> int:
        return len(self._pages)

    def extend(self, runs: np.ndarray) -> None:
        """Append `runs` as new pages."""
        for offset in range(0, len(runs), LIMITS.page_run_count):
            page = runs[offset : offset + LIMITS.page_run_count]
            starts = get_run_start(page)
            codes = get_run_code(page).astype(np.uint8)
            lengths = np.diff(starts, append=starts[-1] + 1)
            # Codes alone cannot represent an empty run, or the boundary between two runs with equal codes.
            store_codes = lengths.sum() < page.nbytes and lengths.all() and (codes[1:] != codes[:-1]).all()
            self._pages.append((int(starts[0]), np.repeat(codes, lengths) if store_codes else page.copy()))
            self.bounds.append(self.bounds[-1] + len(page))

    def get_page_runs(self, page: int) -> np.ndarray:
        """Return the packed runs of the page with index `page`."""
        start, stored = self._pages[page]
        if stored.dtype == np.int64:
            return stored
        run_offsets = np.flatnonzero(np.concatenate([[True], stored[1:] != stored[:-1]]))
        return pack_run(run_offsets + start, stored.take(run_offsets))


def count(program: Program, pages: Pages, totals: np.ndarray) -> list[np.ndarray]:
    """Add the counts of `program` on `pages` to `totals`, and return its outputs."""
    graph = _Graph(pages)
    try:
        for step in program.steps:  # in this order, the recursion stays shallow
            if step.op not in ("sum", "histogram"):
                graph.get_node(step, graph.is_mirrored(step))
        additions = [
            (step, [graph.get_node(column, False) for column in step.inputs])
            for step in program.steps
            if step.op in ("sum", "histogram")
        ]
        outputs = [graph.get_node(column, False) for column in program.outputs]
        graph.summarize_pages()
        for page in range(len(pages)):
            for step, inputs in additions:
                if inputs[0].size(page):
                    _add_page_to_totals(totals, step, *(node.page(page) for node in inputs))
        return [node.read_rows(0, node.bounds[-1]).astype(np.int64) for node in outputs]
    finally:
        graph.cache.clear()  # nodes form reference cycles, which only the garbage collector frees


def _add_page_to_totals(totals: np.ndarray, step: Column, weight: np.ndarray, index: np.ndarray | None = None) -> None:
    """Add one page of `weight` to `totals` at the offset of `step`: as a sum, or as a histogram over `index`."""
    offset = next(arg for arg in step.args if isinstance(arg, int))
    if index is None:
        totals[offset] += np.count_nonzero(weight) if weight.dtype == bool else weight.sum()
    else:
        rows = np.flatnonzero(weight)
        np.add.at(totals, index.take(rows) + offset, weight.take(rows).astype(np.int64))


class _PageCache:
    """An LRU cache of computed column pages, of up to `CACHE_BYTES`."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[object, int], np.ndarray] = OrderedDict()
        self._bytes = 0

    def get(self, compute: Callable[[int], np.ndarray], page: int) -> np.ndarray:
        key = compute, page
        if (values := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
            return values
        values = self._entries[key] = compute(page)
        self._bytes += values.nbytes + _BYTES_PER_ENTRY
        while self._bytes > CACHE_BYTES:
            self._bytes -= self._entries.popitem(last=False)[1].nbytes + _BYTES_PER_ENTRY
        return values

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0


class _Node:
    """A column that is computed page by page. It can be read after `level` passes."""

    def __init__(
        self, cache: _PageCache, bounds: Sequence[int], level: int, is_flag: bool, compute: Callable[[int], np.ndarray]
    ) -> None:
        self.bounds = bounds
        self.level = level
        self.dtype = bool if is_flag else np.int64
        self.page = functools.partial(cache.get, compute)

    def size(self, page: int) -> int:
        return self.bounds[page + 1] - self.bounds[page]

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return the values of the rows `start:stop`, with 0 outside the table."""
        values = np.zeros(stop - start, dtype=self.dtype)
        row = max(start, 0)
        end = min(stop, self.bounds[-1])
        while row < end:
            page = bisect.bisect_right(self.bounds, row) - 1
            page_start = self.bounds[page]
            copy_stop = min(self.bounds[page + 1], end)
            values[row - start : copy_stop - start] = self.page(page)[row - page_start : copy_stop - page_start]
            row = copy_stop
        return values

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return the values at the indices `rows`, with 0 outside the table."""
        # Most rows lie in one page, so try the page of the middle row first.
        middle_row = int(rows[len(rows) // 2])
        if 0 <= middle_row < self.bounds[-1]:
            page = bisect.bisect_right(self.bounds, middle_row) - 1
            page_rows = rows - self.bounds[page]
            values = self.page(page).take(page_rows, mode="clip")
            (pending_indices,) = (page_rows.view(np.uint64) >= self.size(page)).nonzero()
            if not len(pending_indices):
                return values
            values[pending_indices] = 0
        else:
            values = np.zeros(len(rows), dtype=self.dtype)
            pending_indices = np.arange(len(rows))
        pending_rows = rows[pending_indices]
        is_pending = pending_rows.view(np.uint64) < self.bounds[-1]
        while len(pending_rows := pending_rows[is_pending]):
            pending_indices = pending_indices[is_pending]
            page = bisect.bisect_right(self.bounds, int(pending_rows[0])) - 1
            page_rows = pending_rows - self.bounds[page]
            is_in_page = page_rows.view(np.uint64) < self.size(page)
            values[pending_indices[is_in_page]] = self.page(page)[page_rows[is_in_page]]
            is_pending = ~is_in_page
        return values


class _Graph:
    """The nodes of one program on one table of runs. A mirrored node holds its column with the last row first."""

    def __init__(self, pages: Pages) -> None:
        self.cache = _PageCache()
        self._pages = pages
        #: Pairs of a pass and a function that this pass calls with each page index.
        self._summaries: list[tuple[int, Callable[[int], None]]] = []
        self.get_node = functools.cache(self._build_node)
        self.is_mirrored = functools.cache(self._is_mirrored)
        self._get_selection = functools.cache(self._build_selection)

    def summarize_pages(self) -> None:
        """Run the passes that summarize each page for scans and selections, level by level."""
        for level in sorted({level for level, _ in self._summaries}):
            summaries = [summary for summary_level, summary in self._summaries if summary_level == level]
            for page in range(len(self._pages)):
                for summary in summaries:
                    summary(page)

    def _is_mirrored(self, column: Column) -> bool:
        """Return whether `column` in reverse is aligned with its source runs. Only speed depends on it."""
        if column.op == "flip":
            return not self.is_mirrored(column.inputs[0])
        if column.op in ("select", "sort"):
            return False
        return any(map(self.is_mirrored, column.inputs[column.op == "gather" :]))

    def _get_page_layout(self, table: ColumnTable) -> tuple[Sequence[int], int]:
        """Return the page bounds of `table`, and the level from which they are known."""
        if table.parent is None:
            return self._pages.bounds, 0
        selection = self._get_selection(table.source.inputs[0])
        return selection.bounds, selection.level

    def _build_node(self, column: Column, mirrored: bool) -> _Node:
        """Build the node of `column`, in reverse row order if `mirrored`."""
        op = column.op
        if op == "flip":
            return self.get_node(column.inputs[0], not mirrored)
        bounds, level = self._get_page_layout(column.table)

        def make_node(compute: Callable[[int], np.ndarray], *inputs: _Node, pass_count: int = 0) -> _Node:
            node_level = max([level, *(node.level for node in inputs)]) + pass_count
            return _Node(self.cache, bounds, node_level, column.is_flag, compute)

        if op == "index":
            if mirrored:
                return make_node(lambda page: bounds[-1] - 1 - np.arange(bounds[page], bounds[page + 1]))
            return make_node(lambda page: np.arange(bounds[page], bounds[page + 1]))
        if op in ("full", "earlier"):
            value = column.args[0] if op == "full" else 0
            return make_node(lambda page: np.full(bounds[page + 1] - bounds[page], value, dtype=np.int64))
        if mirrored and op in ("runs", "select", "sort"):
            unmirrored = self.get_node(column, False)
            return make_node(
                lambda page: unmirrored.read_rows(bounds[-1] - bounds[page + 1], bounds[-1] - bounds[page])[::-1],
                unmirrored,
            )
        if op == "runs":
            return make_node(self._pages.get_page_runs)
        if op == "select":
            selection = self._get_selection(column.inputs[0])
            if selection.bounds is bounds:
                return selection
            return make_node(lambda page: selection.read_rows(bounds[page], bounds[page + 1]), selection)
        if op == "gather":
            is_source_mirrored = self.is_mirrored(column.inputs[0])
            source = self.get_node(column.inputs[0], is_source_mirrored)
            rows = self.get_node(column.inputs[1], mirrored)

            def gather(page: int) -> np.ndarray:
                indices = rows.page(page).astype(np.int64, copy=False)
                return source.take(source.bounds[-1] - 1 - indices if is_source_mirrored else indices)

            return make_node(gather, source, rows)

        inputs = [self.get_node(argument, mirrored) for argument in column.inputs]
        first_input = inputs[0]
        constants = [arg for arg in column.args if isinstance(arg, int)]
        if op == "shift":
            steps = -constants[0] if mirrored else constants[0]
            return make_node(
                lambda page: first_input.read_rows(bounds[page] + steps, bounds[page + 1] + steps), first_input
            )
        if op == "sort":
            get_sorted_values = functools.cache(lambda: np.sort(first_input.read_rows(0, bounds[-1])))
            return make_node(lambda page: get_sorted_values()[bounds[page] : bounds[page + 1]], first_input)
        if op in ("cumsum", "cummax"):
            return make_node(
                self._build_scan(np.add if op == "cumsum" else np.maximum, first_input, mirrored),
                first_input,
                pass_count=1,
            )
        function: Callable[..., np.ndarray] = np.where
        if op != "where":
            function = _ELEMENTWISE[op] if column.is_flag else functools.partial(_ELEMENTWISE[op], dtype=np.int64)
        if len(inputs) == 1:
            return make_node(lambda page: function(first_input.page(page), *constants), first_input)
        return make_node(lambda page: function(*[node.page(page) for node in inputs]), *inputs)

    def _build_selection(self, flag: Column) -> _Node:
        """Build the node of the row indices at which `flag` is set. Each is in the same page as its row."""
        flags = self.get_node(flag, False)
        bounds = array("q", [0])

        def summarize_page(page: int) -> None:
            bounds.append(bounds[-1] + (int(np.count_nonzero(flags.page(page))) if flags.size(page) else 0))

        def compute(page: int) -> np.ndarray:
            return flags.page(page).nonzero()[0] + flags.bounds[page]

        self._summaries.append((flags.level, summarize_page))
        return _Node(self.cache, bounds, flags.level + 1, False, compute)

    def _build_scan(self, combine: np.ufunc, values: _Node, is_reversed: bool) -> Callable[[int], np.ndarray]:
        """Register the summary pass of a scan of `values` with `combine`, and return its page function."""
        direction = slice(None, None, -1 if is_reversed else 1)
        page_carries = np.zeros(len(self._pages) + 2, dtype=np.int64)  # with a 0 at each end

        def summarize_page(page: int) -> None:
            if values.size(page):
                page_carries[page + 1] = combine.reduce(values.page(page), dtype=np.int64)
            if page == len(self._pages) - 1:
                page_carries[direction] = combine.accumulate(page_carries[direction])

        def compute(page: int) -> np.ndarray:
            scanned = values.page(page).astype(np.int64)
            ordered = scanned[direction]
            ordered[:1] = combine(ordered[:1], page_carries[page + 2 if is_reversed else page])
            combine.accumulate(ordered, out=ordered)
            return scanned

        self._summaries.append((values.level, summarize_page))
        return compute
