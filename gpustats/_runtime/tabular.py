"""Letting a public function take tables: columns by name, dates, and rows grouped by keys.

The function itself sees only arrays and `lengths`. Its arguments are translated before it runs, and
its results are labelled and put back in the table's order. Plain arrays skip all of this.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from gpustats._runtime import dates, frames, keys, share, spreading
from gpustats._runtime.arrays import GPU_ARRAY, as_array, namespace
from gpustats._runtime.batch import labelled
from gpustats._runtime.errors import Interrupted
from gpustats._runtime.keys import Groups
from gpustats._runtime.labels import NO_LABELS, Labels, Naming, naming
from gpustats._runtime.ragged import checked_lengths
from gpustats._runtime.spreading import Arguments, Describe, Work

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PLAIN = frozenset({type(None), bool, int, float, str, GPU_ARRAY})
# Options whose columns have names, and the label under which a model remembers them.
_PREDICTORS = dict.fromkeys(("predictors", "predictors_new"), "predictors") | dict.fromkeys(
    ("weight_predictors", "transition_predictors", "future_predictors"), "gate_predictors"
)
_BY_ENTRY = "trials", "offset", "point_noise"  # These may have a column for each of the data's.
_KEYED = frozenset({"by", "by_new", "shared", *_PREDICTORS, *_BY_ENTRY})


class Roles(NamedTuple):
    """What a family says of a function's arguments and results. Some may be absent."""

    data: str = ""  # the rows that `by` groups, and whose columns the models know
    beside: tuple[str, ...] = ()  # those with an item for each of these rows
    new: str = ""  # points with the same columns, which `by_new` groups
    beside_new: tuple[str, ...] = ()  # those with an item for each of these
    outputs: str = ""  # one of `beside` that has named columns of its own
    records: tuple[str, ...] = ("model",)  # models and results, which may have labels
    per_member: Mapping[str, int] = {}  # arrays that go with the records: their own axes
    by_row: Mapping[str, int] = {}  # results with an axis of rows; "" is the result itself
    by_column: Mapping[str, int] = {}  # and with an axis of columns
    takes_dates: bool = False
    pools: bool = False  # whether sequences that share a model give one result
    keeps_members: bool = False  # whether members whose key has no rows stay in the batch
    # The family's own steps: once the columns are in order, and once the rows are.
    after_columns: Callable[["Translation"], None] | None = None
    after_rows: Callable[["Translation"], None] | None = None
    # It is shown the result, and can ask for the arguments as the user passed them.
    afterwards: Callable[[Any, Callable[[], Arguments]], None] | None = None


def tabular(
    roles: Roles, work: Describe | Work | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """With `work`, the function is also spread over Dask's chunks, as by `spreading.spread`."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        signature = inspect.signature(function)
        places = {name: i for i, name in enumerate(signature.parameters)}
        names = roles.data, roles.new, roles.outputs, *roles.records
        watched = [(places[name], name) for name in names if name in places]

        def on_arrays(*args: Any, **options: Any) -> _R:
            if work is None or not spreading.holds_dask(args, options):
                return function(*args, **options)
            return spreading.run(function, public, work, args, options)

        def translated(*args: _P.args, **options: _P.kwargs) -> _R:
            # A small call takes tens of microseconds, so plain arrays pass with no further call.
            is_plain = _KEYED.isdisjoint(options) or _has_no_keys(options)
            for place, name in watched:
                value = args[place] if place < len(args) else options.get(name)
                if type(value) not in _PLAIN and getattr(value, "_labels", False) is not None:
                    is_plain = is_plain and type(value) is np.ndarray and value.dtype.kind in "fiub"
            if is_plain and "dask" not in sys.modules:
                return function(*args, **options)
            if is_plain or naming.get() or share.current():
                return on_arrays(*args, **options)
            return Translation(roles, _by_name(signature, args, options)).run(on_arrays)

        def followed(*args: _P.args, **options: _P.kwargs) -> _R:
            assert roles.afterwards is not None
            result = translated(*args, **options)
            roles.afterwards(result, functools.partial(_by_name, signature, args, options))
            return result

        public = functools.wraps(function)(followed if roles.afterwards else translated)
        return public

    return decorate


def _by_name(signature: inspect.Signature, args: tuple[Any, ...], options: Arguments) -> Arguments:
    bound = signature.bind(*args, **options)
    bound.apply_defaults()
    return dict(bound.arguments)


def _has_no_keys(options: Arguments) -> bool:
    is_ungrouped = options.get("by") is options.get("by_new") is None
    beside = (options[name] for name in options if name in _PREDICTORS or name in _BY_ENTRY)
    is_unnamed = all(type(value) in _PLAIN or type(value) is np.ndarray for value in beside)
    return is_ungrouped and is_unnamed and type(options.get("shared", False)) is bool


def labels_of(record: Any) -> Labels:
    return getattr(record, "_labels", None) or NO_LABELS


class Translation:
    """One call. `labels` is what its results will remember, and `pools` each sequence's model."""

    def __init__(self, roles: Roles, arguments: Arguments) -> None:
        self.roles, self.arguments = roles, arguments
        self.records = [name for name in roles.records if labels_of(arguments.get(name)).known()]
        known: dict[str, Any] = {}
        for name in self.records[::-1]:
            known |= labels_of(arguments[name]).known()
        self.labels = Labels(**known)
        if self.labels.keys is not None and not self.labels.keys.ndim:
            self.labels = self.labels.without_members()  # One model serves any key.
        self.n_row_axes = 1  # of the data
        self.groups: Groups | None = None
        self.pools: np.ndarray | None = None
        self.finish: Callable[[Any], Any] = lambda result: result  # the family's, before labelling
        self._new_groups: Groups | None = None
        self._places: list[int] | None = None  # of the model's columns, in the table that was asked
        self._orders: dict[str, np.ndarray] = {}

    def run(self, function: Callable[..., _R]) -> _R:
        roles = self.roles
        n_given = len(frames.names_of(self.arguments.get(roles.data)) or ())
        self._match_columns()
        self._match_beside(n_given)
        if roles.after_columns:
            roles.after_columns(self)
        self._group()
        self._group_new_points()
        if roles.after_rows:
            roles.after_rows(self)
        token = naming.set(Naming(self.labels.keys, self._orders))
        try:
            return self._given_back(self.finish(function(**self.arguments)))
        except Interrupted as interruption:
            interruption.fit = labelled(self.finish(interruption.fit), self.labels)
            raise
        finally:
            naming.reset(token)

    def remember(self, **labels: Any) -> None:
        self.labels = replace(self.labels, **labels)

    def _match_columns(self) -> None:
        roles, arguments = self.roles, self.arguments
        # A posterior holds points. A covariance alone may be used on numbers of days.
        origins = (self.labels.origins or ()) if roles.keeps_members else None
        for name in (roles.data, roles.new):
            if arguments.get(name) is None:
                continue
            value, given = arguments[name], frames.names_of(arguments[name])
            wanted = self.labels.columns
            if wanted and given and not frames.is_series(value):
                self._places = frames.places_of(wanted, given, name)
            value = frames.in_order(value, wanted, name)
            if roles.takes_dates:
                value, found = dates.in_days(value, name, origins)
                origins = found or ()
                self.remember(origins=found)
            arguments[name] = value
            self.remember(columns=wanted or (given if name == roles.data else None))
        if (outputs := arguments.get(roles.outputs)) is not None:
            wanted = self.labels.outputs if roles.keeps_members else None
            arguments[roles.outputs] = frames.in_order(outputs, wanted, roles.outputs)
            self.remember(outputs=wanted or frames.names_of(outputs))

    def _match_beside(self, n_given: int) -> None:
        """Predictors go by name. Entries go by the data's names, or else follow its columns."""
        arguments, columns = self.arguments, self.labels.columns
        for name, label in _PREDICTORS.items():
            if (value := arguments.get(name)) is not None:
                wanted = getattr(self.labels, label)
                arguments[name] = frames.in_order(value, wanted, name)
                self.remember(**{label: wanted or frames.names_of(value)})
        for name in _BY_ENTRY:
            if (value := arguments.get(name)) is None or frames.is_series(value):
                continue
            if columns and {*columns} <= {*(frames.names_of(value) or ())}:
                arguments[name] = frames.in_order(value, columns, name)
            elif self._places and (array := as_array(value, name)).ndim > 1:
                n_axes = array.ndim - np.ndim(arguments[self.roles.data]) + 1
                for axis in range(-n_axes * (array.shape[-1] == n_given), 0):
                    array = array.take(namespace(array).asarray(self._places), axis=axis)
                arguments[name] = array

    def _groups_of(self, by: str, lengths: str) -> Groups | None:
        if (value := self.arguments.get(by)) is None:
            return None
        if self.arguments[lengths] is not None:
            raise ValueError(f"{by} and {lengths} each divide the rows; pass only one of them.")
        self.arguments[by] = None
        return keys.grouped(value, by)

    def _group(self) -> None:
        groups, shared = self._groups_of("by", "lengths"), self.arguments.get("shared", False)
        if not isinstance(shared, int | np.bool):
            self._pool(groups, keys.grouped(shared, "shared"))
        elif groups is not None:
            groups = self._find_members(groups)
        elif self.labels.pools is not None and self._n_sequences() == len(self.labels.pools):
            sequences = self.labels.of_sequences()
            for name in self.records:
                self._assign(name, self.labels.pools, sequences)
        if groups is not None:
            self._regroup(groups, "by", "lengths", self.roles.data, *self.roles.beside)
            self.groups = groups
            self.remember(order=groups.order)

    def _n_sequences(self) -> int | None:
        if (lengths := self.arguments.get("lengths")) is not None:
            return len(lengths)
        shape = np.shape(self.arguments.get(self.roles.data, 0))
        return shape[0] if len(shape) == 2 + self.n_row_axes else None

    def _pool(self, groups: Groups | None, pools: Groups) -> None:
        """`pools` has a key for each row, or else for each sequence."""
        codes, lengths = pools.codes(), self.arguments["lengths"]
        count = self._n_sequences() if groups is None else len(groups.keys)
        if groups is not None or (lengths is not None and len(codes) != count):
            codes = _of_each_sequence(codes, groups, lengths)
        elif len(codes) != count:
            raise ValueError(
                f"shared has {len(codes)} keys; pass one for each row beside by or lengths, or one "
                "for each sequence of a batch with one axis."
            )
        for name in self.records:
            if (own := _member_keys(self.arguments[name], name)) is not None:
                self._narrow(name, _places(pools.keys, own, "shared", name))
        self.pools, self.arguments["shared"] = codes, True
        self._remember_pools(pools.keys, pools.names, Labels(*(groups or ())[:2]))

    def _remember_pools(self, own: np.ndarray, names: Any, sequences: Labels) -> None:
        self.remember(keys=own, key_names=names, pools=self.pools)
        self.remember(sequence_keys=sequences.keys, sequence_names=sequences.key_names)

    def _find_members(self, groups: Groups) -> Groups:
        """Narrows the records to the members that the groups name."""
        self.labels = replace(
            self.labels.without_members(), keys=groups.keys, key_names=groups.names
        )
        for name in self.records:
            record = self.arguments[name]
            if (own := _member_keys(record, name)) is None:
                continue
            if labels_of(record).pools is not None:
                places = _pools_of(groups, labels_of(record), own, name)
                self._assign(name, places, Labels(groups.keys, groups.names))
            elif self.roles.keeps_members:
                groups = groups.placed(_places(groups.keys, own, "by", name), own)
                self.remember(keys=own, key_names=labels_of(record).key_names)
            else:
                self._narrow(name, _places(groups.keys, own, "by", name))
        return groups

    def _assign(self, name: str, places: np.ndarray, sequences: Labels) -> None:
        """Gives each sequence the member of a record at its place."""
        labels = labels_of(self.arguments[name])
        if not (self.roles.pools and self.arguments.get("shared", True)):
            self._narrow(name, places)
            self.labels = replace(
                self.labels.without_members(), keys=sequences.keys, key_names=sequences.key_names
            )
            return
        own = _member_keys(self.arguments[name], name)
        assert own is not None
        used = np.arange(len(own)) if self.roles.keeps_members else np.unique(places)
        self._narrow(name, used)
        self.pools = used.searchsorted(places)
        self._remember_pools(own[used], labels.key_names, sequences)

    def _narrow(self, name: str, places: np.ndarray) -> None:
        record = self.arguments[name]
        count = record.batch_shape[-1]
        if np.array_equal(places, np.arange(count)):
            return
        index = (..., places) if len(record.batch_shape) > 1 else places
        self.arguments[name] = (
            record._members(index) if hasattr(record, "_members") else record[index]
        )
        for other, n_axes in self.roles.per_member.items():
            value = self.arguments.get(other, 0)
            if np.shape(value)[: np.ndim(value) - n_axes][-1:] == (count,):
                self.arguments[other] = as_array(value, other)[
                    (..., places, *[slice(None)] * n_axes)
                ]

    def _group_new_points(self) -> None:
        if (groups := self._groups_of("by_new", "lengths_new")) is None:
            return
        own = self.labels.of_sequences().keys
        if own is not None:
            owner = "by" if self.groups else self.records[0].replace("self", "the posterior")
            groups = groups.placed(
                _places(groups.keys, _last_axis(own, owner), "by_new", owner), own
            )
        elif self._is_one_member():
            return
        self._regroup(groups, "by_new", "lengths_new", self.roles.new, *self.roles.beside_new)
        self._new_groups = groups

    def _is_one_member(self) -> bool:
        records = (self.arguments.get(name) for name in self.roles.records)
        batched = any(getattr(record, "batch_shape", ()) for record in records)
        return not batched and self._n_sequences() is None

    def _regroup(self, groups: Groups, by: str, lengths: str, *names: str) -> None:
        def taken(value: Any, label: str) -> Any:
            if isinstance(value, Mapping):
                return {key: taken(own, f"{label}[{key!r}]") for key, own in value.items()}
            array = as_array(value, label)
            if not array.ndim and label in _BY_ENTRY:
                return array
            if array.shape[:1] != (n_rows := int(groups.lengths.sum()),):
                raise ValueError(
                    f"{label} has shape {array.shape}, but {by} has {n_rows} keys; it must have a "
                    "row for each, and no batch axes."
                )
            if groups.order is None:
                return array
            self._orders[label] = groups.order
            return array.take(namespace(array).asarray(groups.order), axis=0)

        self.arguments[lengths] = groups.lengths
        for name in names:
            if self.arguments.get(name) is not None:
                self.arguments[name] = taken(self.arguments[name], name)

    def _given_back(self, result: Any) -> Any:
        groups = self._new_groups if self.roles.new else self.groups
        if groups is not None and (order := groups.order) is not None:
            result = _changed(
                result,
                self.roles.by_row,
                lambda a, axis: keys.restored(a, order, axis, namespace(a)),
            )
        if self._places and self._places != sorted(self._places):
            turns = np.argsort(self._places)
            result = _changed(
                result,
                self.roles.by_column,
                lambda a, axis: a.take(namespace(a).asarray(turns), axis=axis),
            )
        return labelled(result, self.labels)


def share_by_pools(call: Translation) -> None:
    """An `after_rows` for a function whose `shared` takes each sequence's pool."""
    if call.pools is not None and "shared" in call.arguments:
        call.arguments["shared"] = call.pools


def _changed(result: Any, axes: Mapping[str, int], change: Callable[[Any, int], Any]) -> Any:
    if "" in axes:
        return change(result, axes[""])
    found = {name: getattr(result, name) for name in axes}
    found = {name: change(own, axes[name]) for name, own in found.items() if own is not None}
    if not found:
        return result
    if not isinstance(result, tuple):
        return result._from_fields(result._fields() | found)
    changed = result._replace(**found)  # type: ignore[attr-defined]
    getattr(changed, "__dict__", {}).update(getattr(result, "__dict__", {}))
    return changed


def _member_keys(record: Any, name: str) -> np.ndarray | None:
    own = labels_of(record).keys
    return None if own is None or not own.ndim else _last_axis(own, name)


def _last_axis(own: np.ndarray, name: str) -> np.ndarray:
    first = own[(0,) * (own.ndim - 1)]
    if own.ndim > 1 and (own != first).any():
        raise ValueError(f"The keys of {name} must run along its last batch axis.")
    return first


def _places(
    wanted: np.ndarray, among: np.ndarray, by: str, owner: str, more: str = ""
) -> np.ndarray:
    places = keys.find(wanted, among)
    if len(unknown := wanted[places < 0]):
        some = ", ".join(map(keys.spelled, unknown[:8]))
        others = f" and {len(unknown) - 8} more" * (len(unknown) > 8)
        like = f" Its keys are like {keys.spelled(among[0])}." if len(among) else ""
        raise ValueError(
            f"{by} has the key{'s' * (len(unknown) > 1)} {some}{others}, for which {owner} has no "
            f"member.{like}{more}"
        )
    return places


def _pools_of(groups: Groups, labels: Labels, own: np.ndarray, name: str) -> np.ndarray:
    """By the pools' own key if the groups have that column, or else by those of the fit."""
    assert labels.pools is not None
    columns = keys.columns_of(groups.keys, groups.names)
    if labels.key_names and columns.keys() >= {*labels.key_names}:
        wanted = (
            groups.keys[list(labels.key_names)] if own.dtype.names else columns[labels.key_names[0]]
        )
        return _places(wanted, own, "by", name)
    if labels.sequence_keys is None:
        return _places(groups.keys, own, "by", name)
    more = " For new sequences, give by the column that was passed as shared, too."
    return labels.pools[_places(groups.keys, labels.sequence_keys, "by", name, more)]


def _of_each_sequence(codes: np.ndarray, groups: Groups | None, lengths: Any) -> np.ndarray:
    counts = checked_lengths(lengths, len(codes)) if groups is None else groups.lengths
    if len(codes) != counts.sum():
        raise ValueError(f"shared has {len(codes)} keys, but by has {counts.sum()}.")
    codes = codes if groups is None or groups.order is None else codes[groups.order]
    own = codes[(counts.cumsum() - counts).clip(max=len(codes) - 1)]
    if (mixed := codes != own.repeat(counts)).any():
        which = int(counts.cumsum().searchsorted(mixed.argmax(), "right"))
        label = which if groups is None else keys.spelled(groups.keys[which])
        raise ValueError(
            f"The rows of sequence {label} have different keys in shared. If sequences are "
            "numbered anew for each of those keys, pass both columns as by."
        )
    return own
