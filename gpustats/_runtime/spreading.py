"""Running a public function on Dask's workers, a chunk of the batch on each.

A family describes the arguments that can have batch axes, with a letter for each of their own
axes. A leading "N" is for rows that `lengths` may divide, and "M" for those of `lengths_new`. A "+"
allows axes of draws before the batch's. Models and results that are passed in need no description.
"""

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from gpustats._runtime import chunks
from gpustats._runtime.arrays import Shape, as_array
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.errors import NumericalError, warn
from gpustats._runtime.joining import joined, summed
from gpustats._runtime.philox import key_from
from gpustats._runtime.ragged import checked_lengths
from gpustats._runtime.share import Share

_P = ParamSpec("_P")
_R = TypeVar("_R")
Arguments = dict[str, Any]
Axes = dict[str, Any]  # letters by name; or for an argument that holds several arrays, as it does

_LENGTHS = {"N": "lengths", "M": "lengths_new"}


class Work(NamedTuple):
    """What a family says of one call."""

    axes: Axes
    n_draw_axes: int = 0  # of each result, before the batch's
    pooled_by: str | None = None  # the model whose members each pool their data, which is not cut
    is_backward: bool = False  # whether each result is the gradient by the argument of its name
    merge: Callable[[Sequence[Any]], Any] | None = None  # if results are not to be joined up


# It may settle arguments that would otherwise be read from each chunk. None spreads nothing.
Describe = Callable[[Arguments], Work | None]


def spread(describe: Describe | Work) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Makes a public function take Dask arrays that are chunked along the batch's first axis."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def public(*args: _P.args, **options: _P.kwargs) -> _R:
            if not holds_dask(args, options):
                return function(*args, **options)
            return run(function, public, describe, args, options)

        return public

    return decorate


def holds_dask(args: tuple[Any, ...], options: Arguments) -> bool:
    return "dask" in sys.modules and _holds_dask((*args, *options.values()))


def run(
    function: Callable[..., _R],
    public: Callable[..., _R],
    describe: Describe | Work,
    args: tuple[Any, ...],
    options: Arguments,
) -> _R:
    """The workers are sent `public`, the name under which they can import the function."""
    bound = inspect.signature(function).bind(*args, **options)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    work = describe if isinstance(describe, Work) else describe(arguments)
    cuts = work and _Cuts.of(arguments, work)
    return _run(public, cuts) if cuts else function(*args, **options)


def _holds_dask(values: Any) -> bool:
    return any(
        hasattr(value, "__dask_graph__") or (type(value) is dict and _holds_dask(value.values()))
        for value in values
    )


def _mapped(function: Callable[[Any, str], Any], value: Any, axes: Any) -> Any:
    """The value, with `function` of each of its arrays that the axes describe."""
    if isinstance(axes, Mapping):
        if value is None or not hasattr(value, "keys"):
            return value
        own = {key: value[key] for key in value.keys()}  # noqa: SIM118  A DataFrame is no dict.
        return own | {key: _mapped(function, own[key], axes[key]) for key in own if key in axes}
    if isinstance(axes, tuple):
        is_alike = isinstance(value, tuple | list) and len(value) == len(axes)
        return tuple(map(functools.partial(_mapped, function), value, axes)) if is_alike else value
    return value if value is None or isinstance(value, str) else function(value, axes)


class _Argument(NamedTuple):
    """An array or a record, and how it is divided."""

    value: Any
    axis: int | None  # None if every share gets all of it
    ends: np.ndarray | None  # If the axis is rows, where each member's end.

    def edges(self, members: np.ndarray) -> list[int]:
        return (members if self.ends is None else np.r_[0, self.ends][members]).tolist()


class _Block(NamedTuple):
    """Stands for one of the Dask blocks that a share's task is given."""

    number: int


class _Cuts(NamedTuple):
    arguments: Arguments  # with an _Argument for each value that is described
    work: Work
    batch_shape: Shape
    edges: np.ndarray  # along the batch's first axis

    @classmethod
    def of(cls, arguments: Arguments, work: Work) -> "_Cuts | None":
        """None unless some Dask array has the batch's first axis."""
        records = {name: "" for name, value in arguments.items() if _is_record(value)}
        axes = work.axes | records | dict.fromkeys(_LENGTHS.values(), "")
        arguments = _mapped(lambda value, _: _as_argument(value), arguments, axes)
        batches = {
            name: _batch_of_all(arguments[name], axes[name]) for name in axes.keys() & arguments
        }
        batch = broadcast_batches(
            **{name: batches[name] for name in sorted(batches) if batches[name]}
        )
        ragged = any(arguments.get(name) is not None for name in _LENGTHS.values())
        if not batch or 0 in batch or (ragged and len(batch) > 1):
            return None
        if work.pooled_by and _axis_of(batches[work.pooled_by], batch) is None:
            return None
        leaders: list[np.ndarray] = []

        def divided(value: Any, letters: str) -> _Argument:
            lengths = arguments.get(_LENGTHS.get(letters[:1], ""))
            if lengths is not None and np.ndim(value):
                found = _Argument(value, 0, checked_lengths(lengths, len(value)).cumsum())
            else:
                found = _Argument(
                    value, _axis_of(_batch_of(value, letters.strip("+")), batch), None
                )
            if found.axis is not None and hasattr(value, "__dask_graph__"):
                edges = np.cumsum(value.chunks[found.axis])
                leaders.append(edges if found.ends is None else found.ends.searchsorted(edges) + 1)
            return found

        arguments = _mapped(divided, arguments, axes)
        if not leaders:
            return None
        edges = np.unique(np.r_[0, leaders[0], batch[0]].clip(max=batch[0]))
        return cls(arguments, work._replace(axes=axes), batch, edges)


def _is_record(value: Any) -> bool:
    return isinstance(getattr(value, "batch_shape", None), tuple)


def _as_argument(value: Any) -> Any:
    if _is_record(value) or isinstance(value, int | float):
        return value
    lazy = chunks.as_dask(value)
    return as_array(value, "An argument") if lazy is None else lazy


def _batch_of(value: Any, letters: str) -> Shape:
    if _is_record(value):
        return value.batch_shape
    shape = np.shape(value)
    return () if letters.startswith("+") else shape[: max(len(shape) - len(letters), 0)]


def _batch_of_all(value: Any, axes: Any) -> Shape:
    shapes: list[Shape] = []
    _mapped(lambda array, letters: shapes.append(_batch_of(array, letters)), value, axes)
    return np.broadcast_shapes(*shapes)


def _axis_of(own: Shape, batch: Shape) -> int | None:
    """Which of an argument's leading axes is the batch's first, if it has that in full."""
    axis = len(own) - len(batch)
    return axis if axis >= 0 and own[axis] == batch[0] else None


def _run(function: Callable[..., Any], cuts: _Cuts) -> Any:
    import dask

    arguments, work, batch_shape, edges = cuts
    blocks: list[list[Any]] = []

    def scattered(argument: _Argument, _: str) -> _Argument | _Block:
        if not hasattr(argument.value, "__dask_graph__"):
            return argument
        if argument.axis is None:
            blocks.append(chunks.blocks_of(argument.value) * (len(edges) - 1))
        else:
            blocks.append(chunks.blocks_of(argument.value, argument.axis, argument.edges(edges)))
        return _Block(len(blocks) - 1)

    settled: Arguments = {"progress": False} if "progress" in arguments else {}
    if "rng" in arguments and not work.is_backward:  # A backward pass takes only seeds.
        settled["rng"] = int(key_from(arguments["rng"]))
    common = _mapped(scattered, arguments | settled, work.axes)
    lengths = arguments.get("lengths") and np.asarray(chunks.computed(arguments["lengths"].value))
    tasks = []
    for i, (start, stop) in enumerate(itertools.pairwise(edges.tolist())):
        own = _mapped(functools.partial(_part, start, stop), common, work.axes)
        job = functools.partial(_on_share, function, own, work.axes)
        share = Share(start, stop, batch_shape, lengths)
        tasks.append(chunks.task(functools.partial(job, share), *(each[i] for each in blocks)))
    results, shares = zip(*dask.compute(*tasks), strict=True)
    _report(shares)
    if work.is_backward:
        return _gradients(results, arguments)
    return work.merge(results) if work.merge else joined(results, work.n_draw_axes)


def _part(start: int, stop: int, argument: _Argument | _Block, _: str) -> Any:
    if isinstance(argument, _Block):
        return argument
    if argument.axis is None:
        return argument.value
    span = slice(*argument.edges(np.array([start, stop])))
    if hasattr(argument.value, "_members"):  # It is a record that indexes as a tuple does.
        return argument.value._members(span)
    return argument.value[(*[slice(None)] * argument.axis, span) if argument.axis else span]


def _on_share(
    function: Callable[..., Any], arguments: Arguments, axes: Axes, share: Share, *blocks: Any
) -> tuple[Any, Share]:
    def fetched(value: Any, _: str) -> Any:
        return blocks[value.number] if isinstance(value, _Block) else value

    share = Share(share.start, share.stop, share.batch_shape, share.lengths)  # A task may rerun.
    try:
        with share.entered():
            result = function(**_mapped(fetched, arguments, axes))
    except ValueError as error:
        error.args = (f"In the chunk [{share.start}:{share.stop}] of the batch, {error}",)
        raise
    share.lengths = None
    return joined([result]), share


def _report(shares: tuple[Share, ...]) -> None:
    """Raises if every member failed. Warnings that differ only in their numbers become one."""
    if all(share.failure for share in shares):
        raise NumericalError(shares[0].failure)
    alike: dict[Any, list[str]] = {}
    for message, category in (warning for share in shares for warning in share.warnings):
        wording = re.sub(r"members?|and \d+ more|[^a-zA-Z]", "", message)
        alike.setdefault((wording, category), []).append(message)
    for (_, category), (first, *others) in alike.items():
        more = f" So too in {len(others)} more of the batch's chunks."
        warn(first + more * bool(others), category)


def _gradients(results: tuple[Any, ...], arguments: Arguments) -> Any:
    """Those by an argument that all the shares have are added up."""
    fields = {}
    for name, first in vars(results[0]).items():
        merge = joined if first is None or arguments[name].axis is not None else summed
        fields[name] = merge([getattr(result, name) for result in results])
    return type(results[0])(**fields)
