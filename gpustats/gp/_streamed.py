"""Data on the host that is too large for the card, and goes through it a few members at a time.

The hyperparameters stay whole on the card.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpustats._runtime import executor, slices
from gpustats._runtime.arrays import FLOAT64, Array, Shape
from gpustats._runtime.members import Extent
from gpustats._runtime.tables import pick
from gpustats.gp._backend import Call
from gpustats.gp._data import Data, Queries
from gpustats.gp._records import TASK, Problem


def most_rows(
    call: Call,
    data: Data,
    n_members: int,
    width: int,
    x_new: Array | None = None,
    n_results: int = 0,
) -> int:
    """How many points to send at a time, or 0 if all fit. A task has `width` gradients, and
    `n_results` counts the entries of the predictions."""
    arrays = [array for array in (*data[:3], x_new) if array is not None]
    itemsize = 4 if all(array.dtype.char in "fe" for array in arrays) else 8
    n_tasks = n_members * data.n_outputs  # At most. Only a scan of y tells if outputs share one.
    tasks = n_tasks * (TASK.itemsize + 8 * (2 + 2 * width))
    n_bytes = itemsize * (sum(array.size for array in arrays) + n_results) + tasks
    n_points = max(data.y.size // data.n_outputs, n_tasks, 1)
    row_bytes = 8 * (data.x.shape[-1] + 2 * data.n_outputs) + tasks // n_points
    return executor.slice_items(call, n_bytes, row_bytes)


def placed(
    call: Call, problem: Problem, stored: np.dtype, tasks: np.ndarray
) -> tuple[Problem, np.ndarray]:
    """Uploads those tasks' rows of a problem whose data is on the host. The tasks are a copy."""
    tasks, n_dims = pick(tasks, np.arange(len(tasks))), problem.x.shape[-1]

    def points(array: Array | None, first: str, count: str) -> Array | None:
        if array is None:
            return None
        rows = array.reshape(-1, n_dims)
        rows, tasks[first] = executor.put_runs(call, rows, tasks[first], tasks[count], stored)
        return rows

    def entries(array: Array | None, first: str, dtype: np.dtype) -> Array | None:
        if array is None:
            return None
        row, output = np.divmod(tasks[first], problem.n_outputs)
        rows = array.reshape(-1, problem.n_outputs)
        rows, row = executor.put_runs(call, rows, row, tasks["n_points"], dtype)
        tasks[first] = row * problem.n_outputs + output
        return rows

    problem = problem._replace(
        x=points(problem.x, "first_point", "n_points"),
        y=entries(problem.y, "first_target", stored),
        point_noise=entries(problem.point_noise, "first_noise", FLOAT64),
        x_new=points(problem.x_new, "first_new", "n_new"),
    )
    return problem, tasks


def in_segments(
    call: Call, problem: Problem, stored: np.dtype, tasks: np.ndarray, most: int
) -> Iterator[tuple[Problem, np.ndarray, slice | np.ndarray, int]]:
    """Some of the tasks, which are in order of their index, with some of their new points. Also
    where the results for those points belong, and how many the points are."""
    n_outputs, each = problem.n_outputs, problem.n_outputs // problem.n_targets
    members = tasks[::each]
    firsts = members["first_result"] // n_outputs

    def fetched(segment: slices.Segment) -> tuple[Problem, np.ndarray, slice | np.ndarray, int]:
        own = pick(tasks, (segment.members[:, None] * each + np.arange(each)).ravel())
        own["first_new"] += segment.start
        own["n_new"] = segment.counts.repeat(each)
        before = n_outputs * (segment.counts.cumsum() - segment.counts)
        own["first_result"] = (before[:, None] + np.arange(each)).ravel()
        return *placed(call, problem, stored, own), segment.among(firsts), int(segment.counts.sum())

    segments = slices.segments(members["n_new"], most, most, members["n_points"] + 1)
    return executor.fed(call, segments, fetched)


def by_points(
    call: Call,
    queries: Queries,
    batch: Shape,
    answer: Callable[[Queries], Sequence[Array]],
    result_bytes: int,
) -> Sequence[Array]:
    """The `answer` for some of every member's new points at a time, if they are too many for the
    card. Its arrays have so many bytes for each point."""
    x_new, n_rows = queries.x_new, int(np.prod(queries.shape))
    budget = executor.slice_bytes(
        call, x_new.size * max(x_new.dtype.itemsize, 4) + n_rows * result_bytes
    )
    if not budget or not n_rows:
        return answer(queries)
    rows, (firsts, counts) = x_new.reshape(-1, x_new.shape[-1]), queries.extent.locate(batch)
    longest = budget // (len(counts) * (8 * rows.shape[1] + result_bytes))
    stored, places = np.dtype("f" if x_new.dtype.char in "fe" else "d"), counts.cumsum() - counts

    def fetched(segment: slices.Segment) -> tuple[Queries, slice | np.ndarray]:
        lengths = np.zeros_like(counts)
        lengths[segment.members] = segment.counts
        part = call.put(rows[segment.among(firsts)], stored)
        own = Queries(part, Extent.ragged(lengths.reshape(batch)), (len(part),), ())
        return own, segment.among(places)

    parts = executor.fed(call, slices.segments(counts, 2**62, longest), fetched)
    return executor.gather(parts, lambda part: (part[1], tuple(answer(part[0]))), n_rows, np)
