"""Which kernel serves a model, and in what shape it is launched.

| States | The sum over paths | The best path | What those give up on |
|---|---|---|---|
| Up to 32 | In registers | In registers | In logs |
| More | In tiles, or in logs if the transitions vary | In a block, or in logs | In logs |
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from gpustats._runtime.arrays import FLOAT64, Array, upload
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import (
    WARP_SIZE,
    Kernel,
    KernelFile,
    Workspace,
    ceil_div,
    next_power_of_two,
    round_up,
)
from gpustats.hmm._cuda.emissions import Listing
from gpustats.hmm._cuda.tables import Tables, tables_of
from gpustats.hmm._cuda.weighing import Reader, is_costly, reader_of
from gpustats.hmm._records import (
    LONGEST_SEGMENT,
    MOST_STATES_CUT,
    Job,
    Keep,
    Pace,
    PathRule,
    PiecePlan,
    run_lengths,
    runs_of,
    split_counts,
)
from gpustats.hmm.emissions import Categorical

_FORWARD_IN_REGISTERS = KernelFile("hmm/forward_in_registers.cu")
_BACKWARD_IN_REGISTERS = KernelFile("hmm/backward_in_registers.cu")
_FORWARD_IN_TILES = KernelFile("hmm/forward_in_tiles.cu")
_BACKWARD_IN_TILES = KernelFile("hmm/backward_in_tiles.cu")
_BEST_IN_BLOCK = KernelFile("hmm/best_in_block.cu")
_FORWARD_IN_LOGS = KernelFile("hmm/forward_in_logs.cu")
_SMOOTH_IN_LOGS = KernelFile("hmm/smooth_in_logs.cu")
_TALLY = KernelFile("hmm/tally.cu")
_TRACE = KernelFile("hmm/trace.cu")
COUNT_TRANSITIONS = KernelFile("hmm/count_transitions.cu")
SUM_RUNS = KernelFile("hmm/sum_runs.cu")
MULTIPLY = KernelFile("hmm/multiply.cu")
DESCEND = KernelFile("hmm/descend.cu")
COMPARE_ROWS = KernelFile("hmm/compare_rows.cu")

THREADS = 128
# For a lane's columns of the matrix. With a table to write or read, more warps must fit.
_SCORING_REGISTERS, _REGISTERS = 128, 64
BACKWARD_THREADS = 64
_HISTOGRAM_BYTES = 40 * 1024  # of such a block
# The kernels in logs keep this many sources in registers, for each of a thread's states.
_MOST_HELD, _HELD_STATES = 4, 4
_MOST_IN_A_BLOCK = 128  # states, whose matrix takes half of a multiprocessor's registers

_Choose = TypeVar("_Choose", bound=Callable[..., Any])


def _remembered(choose: _Choose) -> _Choose:
    """The tables keep the choice, which would otherwise take longer than the launch."""

    @functools.wraps(choose)
    def chosen(tables: Tables, reader: Reader, *options: int) -> Any:
        key, known = (choose, type(reader), options), tables.chosen
        return known.get(key) or known.setdefault(key, choose(tables, reader, *options))

    return cast(_Choose, chosen)


@functools.cache
def _lanes(n_states: int, itemsize: int, registers: int) -> int:
    for lanes in (1, 2, 4, 8, 16):
        own = ceil_div(n_states, lanes)
        if own <= 8 and lanes * own * own * itemsize <= 4 * registers:
            return lanes
    return WARP_SIZE


def in_registers(tables: Tables) -> bool:
    return tables.n_states <= MOST_STATES_CUT


def in_tiles(tables: Tables, rule: int) -> bool:
    return tables.n_states > MOST_STATES_CUT and rule == PathRule.SUM and not tables.varies


def in_block(tables: Tables, rule: int) -> bool:
    """The kernel in logs reads only the transitions that are possible, and so suits sparse ones."""
    n = tables.n_states
    suits = rule == PathRule.BEST and MOST_STATES_CUT < n <= _MOST_IN_A_BLOCK and not tables.varies
    return suits and tables.sources.length > n // 8


def _rows(n_states: int, itemsize: int) -> int:
    """How many of a transfer matrix's rows one thread takes. They share each step's emissions."""
    return n_states if n_states**2 * itemsize <= 4 * _REGISTERS else 1


def pace(job: Job, rule: int) -> Pace:
    n_states, itemsize = job.model.n_states, job.dtype.itemsize
    if n_states > MOST_STATES_CUT:
        is_held = rule == PathRule.BEST and in_block(tables_of(job), rule)
        at_once = _MOST_IN_A_BLOCK**2 // round_up(n_states, 16) ** 2 if is_held else 16
        return Pace(at_once * current_card().multiprocessors, n_states, 100, LONGEST_SEGMENT)
    return _pace_in_registers(n_states, itemsize, current_card().multiprocessors)


@functools.cache
def _pace_in_registers(n_states: int, itemsize: int, multiprocessors: int) -> Pace:
    # Past eight states a lane has so much to do that few warps fill a multiprocessor.
    threads = multiprocessors * (384 if n_states <= 8 else 256)
    transfer = n_states if _rows(n_states, itemsize) == 1 else n_states / 2
    return Pace(
        threads / _lanes(n_states, itemsize, _SCORING_REGISTERS), transfer, 600, LONGEST_SEGMENT
    )


def row_bytes(job: Job) -> int:
    n_tables = 1 if job.model.n_states <= MOST_STATES_CUT else 3
    return job.model.n_states * (n_tables * job.dtype.itemsize + 8 * is_costly(job))


@_remembered
def forward_in_registers(
    tables: Tables, reader: Reader, rule: int, keep: int, units: bool = False
) -> tuple[Kernel, int, Listing]:
    """Also its threads for each task, and its emission."""
    n, dtype = tables.n_states, tables.dtype
    lanes, rows = (
        _lanes(n, dtype.itemsize, _REGISTERS if keep else _SCORING_REGISTERS),
        _rows(n, dtype.itemsize) if units else 1,
    )
    emission = reader.fast(rule == PathRule.BEST, round_up(n, lanes))
    sizes = n, lanes, rows, rule, keep, tables.varies
    kernel = _FORWARD_IN_REGISTERS("forward_in_registers", dtype, emission.struct, *sizes)
    return kernel, lanes * (n // rows if units else 1), emission


def backward_in_registers(job: Job, counting: bool) -> tuple[Kernel, int, int]:
    """Also its lanes, and its shared memory, which is not zero if it tallies the symbols."""
    model, itemsize, shared_bytes = job.model, job.dtype.itemsize, 0
    lanes = _lanes(model.n_states, itemsize, _REGISTERS)
    if counting and isinstance(model.emission, Categorical):
        bins = (model.emission.n_symbols + 1) * ceil_div(model.n_states, lanes)
        if bins * itemsize * BACKWARD_THREADS <= _HISTOGRAM_BYTES:
            shared_bytes = bins * itemsize * BACKWARD_THREADS
    symbol = job.observations.dtype if shared_bytes else "int"
    sizes = model.n_states, lanes, counting, shared_bytes > 0, model._varies
    return (
        _BACKWARD_IN_REGISTERS("backward_in_registers", job.dtype, symbol, *sizes),
        lanes,
        shared_bytes,
    )


def best_in_block(tables: Tables, reader: Reader, keep: int) -> tuple[Kernel, int]:
    """Also its threads."""
    width = round_up(tables.n_states, 16)
    kernel = _BEST_IN_BLOCK("best_in_block", tables.dtype, reader.careful.struct, width, keep)
    return kernel, 2 * width


class Tiling(NamedTuple):
    tiles: Array  # runs of tasks
    together: int
    thread_group: int
    width: int  # of the padded matrix
    block_bytes: int
    tensor_cores: bool  # whether those make the products, and so read the transpose

    @property
    def shape(self) -> tuple[int, int]:
        """Blocks and threads."""
        return len(self.tiles), self.together * self.thread_group

    @property
    def on_chip(self) -> bool:
        return not Workspace.global_bytes(self.block_bytes)


def tiling(tables: Tables, plan: PiecePlan) -> Tiling:
    """Large tiles read the matrix least, but there must be enough of them to fill the card."""
    key = "tiles", tables.dtype
    if key not in plan.kept:
        card, width = current_card(), round_up(tables.n_states, 32)
        counts, task_bytes = (
            run_lengths(plan.tasks["model"]),
            2 * (width + 4) * tables.dtype.itemsize,
        )
        for together in (32, 16, 8):
            full = (counts // together).sum() >= 0.9 * card.multiprocessors
            if full and together * task_bytes <= card.shared_budget:
                break
        # Between the products a thread takes four states at a time.
        thread_group = min(next_power_of_two(width // 4), 256 // together)
        tiles = upload(runs_of(split_counts(counts, -(-counts // together))))
        plan.kept[key] = Tiling(
            tiles, together, thread_group, width, together * task_bytes, card.fast_float64
        )
    return plan.kept[key]


def forward_in_tiles(
    tables: Tables, reader: Reader, tiles: Tiling, keep: int
) -> tuple[Kernel, Listing]:
    emission = reader.fast(False, tiles.width)
    sizes = tiles.width, tiles.together, tiles.thread_group, tiles.tensor_cores, keep, tiles.on_chip
    return _FORWARD_IN_TILES("forward_in_tiles", tables.dtype, emission.struct, *sizes), emission


def backward_in_tiles(tables: Tables, tiles: Tiling) -> Kernel:
    sizes = tiles.width, tiles.together, tiles.thread_group, tiles.tensor_cores, tiles.on_chip
    return _BACKWARD_IN_TILES("backward_in_tiles", tables.dtype, *sizes)


def _thread_groups(tables: Tables, n_vectors: int) -> tuple[int, int, int]:
    """For the kernels in logs: a group's threads, the sources it holds, and a block's bytes."""
    n, sources, varies = tables.n_states, tables.sources.length, tables.varies
    held = sources if sources <= _MOST_HELD and n <= _HELD_STATES * THREADS and not varies else 0
    thread_group = next_power_of_two(ceil_div(n, _HELD_STATES) if held else n)
    most_for_a_warp = WARP_SIZE if held else 2 * WARP_SIZE
    thread_group = min(thread_group, WARP_SIZE) if thread_group <= most_for_a_warp else THREADS
    return thread_group, held, THREADS // thread_group * (n_vectors * n + thread_group) * 8


@_remembered
def forward_in_logs(
    tables: Tables, reader: Reader, rule: int, keep: int
) -> tuple[Kernel, int, int]:
    """Also its thread group, and the bytes of a block's workspace."""
    thread_group, held, block_bytes = _thread_groups(tables, 2)
    sizes = thread_group, held, rule, keep, not Workspace.global_bytes(block_bytes)
    struct = reader.careful.struct
    return (
        _FORWARD_IN_LOGS("forward_in_logs", tables.dtype, struct, *sizes),
        thread_group,
        block_bytes,
    )


@_remembered
def smooth_in_logs(tables: Tables, reader: Reader) -> tuple[Kernel, int, int]:
    thread_group, held, block_bytes = _thread_groups(tables, 4)
    sizes = thread_group, held, not Workspace.global_bytes(block_bytes)
    struct = reader.careful.struct
    return (
        _SMOOTH_IN_LOGS("smooth_in_logs", tables.dtype, struct, *sizes),
        thread_group,
        block_bytes,
    )


def tally(tables: Tables, n_entries: int) -> tuple[Kernel, int]:
    """Also its shared memory."""
    on_chip = not Workspace.global_bytes(8 * THREADS * n_entries)
    kernel = _TALLY("tally", tables.dtype, tables.careful_emission.struct, on_chip)
    return kernel, on_chip * 8 * THREADS * n_entries


def trace(tables: Tables, rule: int) -> tuple[Kernel, int]:
    n = tables.n_states
    states = n if n <= 4 * WARP_SIZE else 0
    lanes = min(next_power_of_two(ceil_div(n, 4)), WARP_SIZE)
    return _TRACE("trace", tables.dtype, states, lanes, rule, tables.varies), lanes


def prepare(
    job: Job, plan: PiecePlan, goal: str, rule: int, keep: int, n_matrices: int = 0
) -> None:
    """Names the kernels that a pass will need, so that they compile side by side."""
    reader, back = reader_of(job), goal in ("smooth", "count")
    tables = reader.tables
    structs = tables.careful_emission.struct, reader.careful.struct
    if (key := (structs, job.dtype, goal, rule, keep)) in plan.kept:
        return
    plan.kept[key] = True
    if plan.seams:
        prepare(job, plan.seams.before, "forward", rule, Keep.NOTHING)
        COMPARE_ROWS("compare_rows", FLOAT64), COMPARE_ROWS("compare_rows", job.dtype)
        if goal == "count":
            prepare(job, plan.seams.after, "smooth", rule, keep)
    if plan.levels:
        forward_in_registers(tables, reader, rule, Keep.NOTHING, True)
        forward_in_logs(tables, reader, rule, Keep.NOTHING)
        for own in {rule, PathRule.BEST} if goal == "trace" else {rule}:
            MULTIPLY("multiply", own, tables.n_states), DESCEND("descend", own, tables.n_states)
    smooth_in_logs(tables, reader) if back else forward_in_logs(tables, reader, rule, keep)
    if in_registers(tables):
        forward_in_registers(tables, reader, rule, keep)
        if back:
            backward_in_registers(job, n_matrices > 0 and not tables.varies)
    elif in_block(tables, rule):
        best_in_block(tables, reader, keep)
    elif in_tiles(tables, rule):
        forward_in_tiles(tables, reader, tiling(tables, plan), keep)
        if back:
            backward_in_tiles(tables, tiling(tables, plan))
    if goal == "count":
        tally(tables, job.model.emission._n_entries), SUM_RUNS("sum_runs")
    elif goal == "trace":
        trace(tables, rule)
