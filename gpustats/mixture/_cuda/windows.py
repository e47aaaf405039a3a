"""The general E-step, and scoring: windows of rows pass through a table of bounded size.

kernels/mixture/window.cuh describes the steps, and `densities` chooses the kernels for two of them.
"""

import math

import cupy
import numpy as np

from gpustats._runtime import memory
from gpustats._runtime.arrays import FLOAT32, FLOAT64, Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import KernelFile, ceil_div, round_up
from gpustats._runtime.totals import SUM_PARTIALS, sum_partials
from gpustats.mixture._cuda import densities, gaps, launches
from gpustats.mixture._cuda.launches import Launch, Work
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import (
    Group,
    Mode,
    PrecisionPath,
    Rows,
    State,
    Statistics,
    Worst,
    as_members,
)

_NORMALISE = KernelFile("mixture/normalise.cu")
_ASSIGN = KernelFile("mixture/assign.cu")
_SCORE = KernelFile("mixture/score.cu")
_WORST_ROWS = KernelFile("mixture/worst_rows.cu")

_ROW_THREADS = 256  # A window's width is a multiple of it.
# A table has rows enough to fill the card many times, or to fill its cache; and no more than this.
_TABLE_ROWS, _CACHED_BYTES, _MOST_TABLE_BYTES = 2**20, 2**25, 2**29 + 2**21
# Of each component in a small table, which serves a single pass in a fit that may need no other.
_SMALL_BYTES = 2**20
# In a large batch, narrower windows would spend their time on the models.
_LEAST_WIDTH = 1024


def member_bytes(layout: ParameterLayout, longest: int) -> int:
    """The memory that one member of a large batch needs here."""
    width = min(round_up(longest, _ROW_THREADS), _LEAST_WIDTH)
    completed = 8 * densities.completed_size(layout, layout.n_dims) * _ROW_THREADS
    return 8 * (layout.n_components + 2) * width + completed + densities.member_bytes(layout)


def _work(
    rows: Rows, group: Group, layout: ParameterLayout, parameters: Array, is_small: bool = False
) -> Work:
    real = FLOAT32 if group.path < PrecisionPath.EXACT else FLOAT64
    extra = densities.completed_size(layout, rows.most_missing) * (group.path == PrecisionPath.GAPS)
    count, row_bytes = len(group.members), (layout.n_components + 2 + extra) * real.itemsize
    most_products = current_card().scaled(launches.MOST_PRODUCTS, real)
    longest = round_up(group.longest, _ROW_THREADS)
    table_rows = min(max(_TABLE_ROWS, _CACHED_BYTES // row_bytes), count * longest)
    table_rows = min(table_rows, _SMALL_BYTES // real.itemsize) if is_small else table_rows
    table_rows = min(table_rows, most_products // math.prod(layout.sums_shape))
    table_rows = memory.how_many(table_rows, row_bytes, 2, _MOST_TABLE_BYTES)
    least = _ROW_THREADS if extra else _LEAST_WIDTH
    widest = max(table_rows // count // _ROW_THREADS * _ROW_THREADS, least)
    width = round_up(ceil_div(longest, ceil_div(longest, widest)), _ROW_THREADS)
    # CuPy's pool keeps every table that a later one outgrows, so a race may use only a few sizes.
    n_bytes = count * width * row_bytes
    room = cupy.cuda.alloc(
        memory.size_class(n_bytes, 2, _MOST_TABLE_BYTES) if count > 1 else n_bytes
    )
    table = cupy.ndarray((count, layout.n_components + 2, width), real, room)
    completed = cupy.ndarray(count * width * extra, real, room + table.nbytes)
    return Work(rows, group, layout, parameters, table, completed)


def _by_rows(
    work: Work, kernel: object, first: tuple, rest: tuple, most: float = math.inf
) -> Launch:
    wanted = ceil_div(16 * current_card().multiprocessors, work.n_members)
    splits = int(min(work.width // _ROW_THREADS, wanted, most))
    return Launch(work, kernel, _ROW_THREADS, 1, splits, first, rest)


def _normalise(work: Work, partials: Array | None, hard: bool) -> Launch:
    n_partials = 0 if partials is None else partials.shape[1]
    kernel, most = _NORMALISE("normalise", work.real), n_partials * work.layout.n_components
    rest = partials, n_partials, int(hard)
    return _by_rows(work, kernel, (work.rows.weights,), rest, most or math.inf)


class Accumulator:
    """The launches of one group's E-step, planned once for many passes."""

    def __init__(
        self, rows: Rows, group: Group, layout: ParameterLayout, state: State, mode: int
    ) -> None:
        work = self._work = _work(rows, group, layout, state.parameters)
        self._density = densities.choose(work)
        # Naming the kernels before any is planned lets them compile side by side.
        self._density.summer(), SUM_PARTIALS("sum_partials")
        if state.assignment is None:
            self._density.weigher(), _NORMALISE("normalise", work.real)
        summing, self._partials = self._density.summing()
        if state.assignment is None:
            shares = [
                *self._density.weighing(),
                _normalise(work, self._partials, mode != Mode.SOFT),
            ]
        else:
            rest = *state.assignment, rows.first_number
            shares = [_by_rows(work, _ASSIGN("assign"), (rows.weights,), rest)]
        self._launches = [*self._density.preparing(), *shares, *summing]

    def accumulate(self) -> Statistics:
        """It may be overwritten by the next call."""
        self._partials.data.memset_async(0, self._partials.nbytes)
        self._density.tabulate()
        self._work.run(self._launches)
        self._density.finish(sums := sum_partials(self._partials))
        return Statistics(sums, self._density.whitens)


def accumulate(
    rows: Rows, group: Group, layout: ParameterLayout, state: State, mode: int
) -> Statistics:
    return Accumulator(rows, group, layout, state, mode).accumulate()


def score(
    rows: Rows, group: Group, layout: ParameterLayout, parameters: Array, wanted: str, out: Array
) -> np.ndarray:
    work = _work(rows, group, layout, parameters)
    density = densities.choose(work)
    if wanted == "filled":
        finish = [_normalise(work, None, False), gaps.Imputer(work).filling(out)]
    else:
        outs = [
            out if wanted == name else None
            for name in ("log_density", "labels", "responsibilities")
        ]
        finish = [_by_rows(work, _SCORE("score", rows.x.dtype, work.real), (), tuple(outs))]
    density.tabulate()
    work.run([*density.preparing(), *density.weighing(), *finish])
    return as_members(group.table.get())["setbacks"] > 0


def worst_rows(
    rows: Rows,
    group: Group,
    layout: ParameterLayout,
    parameters: Array,
    blanks: np.ndarray,
    size: int,
) -> Worst:
    work = _work(rows, group, layout, parameters, is_small=True)
    density, kernel = densities.choose(work), _WORST_ROWS("worst_rows", rows.x.dtype, work.real)
    keys = cupy.zeros((work.n_members, size), np.uint64)
    ranking = _by_rows(work, kernel, (rows.x, rows.weights), (cupy.asarray(blanks), keys, size))
    density.tabulate()
    work.run([*density.preparing(), *density.weighing(), ranking])
    turns, ranks = np.moveaxis(keys.get().view(np.uint32).reshape(-1, size, 2), 2, 0)
    surprises = np.where(ranks >> 31, ranks ^ 1 << 31, ~ranks).view(np.float32)  # common/keys.cuh
    return Worst.of(rows, group, surprises, (~turns).astype(np.int64))
