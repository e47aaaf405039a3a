"""What a pass costs, and so how the sequences reach the back end: whole, or in segments."""

import math

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import memory
from gpustats._runtime.arrays import FLOAT64, working_dtype
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import ceil_div
from gpustats.hmm._backend import Call
from gpustats.hmm._data import Sequences
from gpustats.hmm._passes import Passes, row_products, stored_dtype
from gpustats.hmm._records import LONGEST_SEGMENT, MOST_STATES_CUT, TASK, Counts
from gpustats.hmm._streamed import Limits, PacedPasses, SegmentedPasses
from gpustats.hmm.model import Model

# Either takes an H100 a few tenths of a second: the products of all sequences, or those of one that
# has many states and cannot be cut. A step of that one costs as if it had _STEP_PRODUCTS more.
MOST_PRODUCTS, MOST_IN_TURN, _STEP_PRODUCTS = 10**12, 10**9, 10**4
_LIKELY_CUT = 2**16  # steps


def passes_for(
    call: Call,
    sequences: Sequences,
    model: Model,
    dtype: DTypeLike | None,
    entries: np.ndarray | None = None,
    *,
    table: str = "",
    n_paths: int = 0,
    n_runs: int = 1,
) -> Passes:
    """`table` says if the pass keeps each step's probabilities, as a "result" or as "scratch".
    `n_runs` is how many times a fit takes each sequence."""
    if not call.on_gpu:
        return Passes(call, sequences, model, dtype, entries)
    array, n, n_rows = sequences.observations, model.n_states, math.prod(sequences.rows_shape)
    longest, real = sequences.arrangement.extent.longest, working_dtype(dtype, array)
    most_rows, in_turn = _launch_limits(sequences, model, real, longest, n_paths)

    table_bytes = n * real.itemsize * bool(table)
    scratch = table_bytes if n <= MOST_STATES_CUT else 5 * table_bytes
    written = table_bytes * (table == "result") + 8 * n_paths
    task_bytes = 2 * TASK.itemsize + (8 if n <= MOST_STATES_CUT else 48) * n
    tasks = math.prod(sequences.batch_shape) * task_bytes
    if n <= MOST_STATES_CUT:  # A segment of a long sequence is a task with a transfer matrix.
        tasks += n_rows // LONGEST_SEGMENT * (task_bytes + 12 * n * n) * (longest > LONGEST_SEGMENT)
    needed, staying = n_runs * tasks + scratch * longest, 0
    if call.streams:
        staying = array.size * stored_dtype(array, model).itemsize
        staying += 40 * math.prod(model.batch_shape) * Counts.width(model, 1)  # tables and counts
        needed += staying + written * n_rows
    budget = memory.slice_bytes(needed)
    is_whole = not budget and n_rows * n_runs <= most_rows
    if is_whole and longest <= in_turn:
        return Passes(call, sequences, model, dtype, entries)
    if not budget and not table and longest <= min(in_turn, most_rows):
        return PacedPasses(call, sequences, model, dtype, entries, ceil_div(n_rows, most_rows))
    budget = budget or memory.piece_bytes()
    row_bytes = max(math.prod(sequences.row_shape) * stored_dtype(array, model).itemsize, 8)
    row_bytes += written + scratch
    limits = Limits(
        max(min(most_rows, budget // row_bytes), 1),
        in_turn,
        ceil_div(task_bytes, row_bytes),
        resident=is_whole or not memory.slice_bytes(staying + budget),
        is_whole=is_whole,
    )
    return SegmentedPasses(call, sequences, model, dtype, entries, limits)


def _launch_limits(
    sequences: Sequences, model: Model, dtype: np.dtype, longest: int, n_paths: int
) -> tuple[int, int]:
    """The most rows of one launch, and the most steps of one sequence in it."""
    n, card = model.n_states, current_card()
    products = row_products(model, sequences) + 32 * n * n_paths
    if n <= MOST_STATES_CUT:
        products += n**3 // 4 * (longest > _LIKELY_CUT)
        return card.scaled(MOST_PRODUCTS, dtype) // products, longest
    # So many states may go through the kernels in logs, which work in float64.
    in_turn = card.scaled_in_turn(MOST_IN_TURN, FLOAT64) // (n * n + _STEP_PRODUCTS)
    return card.scaled(MOST_PRODUCTS, FLOAT64) // products, in_turn
