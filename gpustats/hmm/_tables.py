"""What the functions of `hmm` do with tables: text as symbols, pools, and a matrix for each row."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from gpustats._runtime import frames, keys
from gpustats._runtime.arrays import as_array, namespace
from gpustats._runtime.tabular import Roles, Translation
from gpustats.hmm._data import Pooled, has_matrix_for_each_row
from gpustats.hmm.emissions import Categorical
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model
from gpustats.hmm.results import EMStep, ValueAndGradient


def _model_of(call: Translation) -> Any:
    model = call.arguments.get("model", call.arguments.get("init"))
    return model if isinstance(model, Model | GeneralModel) else None


def _takes_symbols(emission: Any, model: Any) -> bool:
    if type(model) is GeneralModel:
        return model._takes_symbols
    return (emission if model is None else type(model.emission)) is Categorical


def _read_symbols(call: Translation) -> None:
    arguments, model = call.arguments, _model_of(call)
    value = arguments["observations"]
    if len(frames.names_of(value) or ()) == 1 and not isinstance(value, list | tuple):
        value = frames.series_of(value)[0].to_native()
    is_text = frames.is_text(value)
    if model is None and is_text and arguments.get("emission", "") is None:
        arguments["emission"] = Categorical
    if not _takes_symbols(arguments.get("emission"), model):
        return
    call.n_row_axes, arguments["observations"], known = 0, value, call.labels.symbols
    if not frames.is_series(value) and frames.names_of(value):
        call.remember(columns=None)  # They are steps.
    if is_text or (known is not None and known.dtype.kind != "U"):
        _encode(call, *keys.factorised(value, "observations"), model)


def _encode(call: Translation, codes: np.ndarray, found: np.ndarray, model: Any) -> None:
    arguments, known = call.arguments, call.labels.symbols
    if model is not None and known is None:
        if found.dtype.kind in "fiub":  # Categories that are the model's own numbers.
            return
        raise TypeError(
            "observations holds text, but the model's symbols are numbers; pass integers, or name "
            "the symbols, as in Categorical(probabilities, symbols=[...])."
        )
    marker = call.labels.missing if model is not None else arguments["missing"]
    if model is not None and marker is None:
        marker = (model.outline if type(model) is GeneralModel else model.emission).missing
    is_symbol = np.array([symbol != marker for symbol in found.tolist()], bool)
    if known is None:
        known = found[is_symbol]
        if arguments["n_symbols"] not in (None, len(known)):
            raise ValueError(
                f"n_symbols is {arguments['n_symbols']}, but observations holds {len(known)}."
            )
        arguments["n_symbols"], arguments["missing"] = max(len(known), 1), None
        call.remember(symbols=known, missing=marker)
    places = keys.find(found, known)
    if len(unknown := found[is_symbol & (places < 0)]):
        raise ValueError(
            f"observations holds {keys.spelled(unknown[0])}, which is none of the model's symbols. "
            "Make it missing, or fit the model to data that has it."
        )
    numbers = np.append(places, -1)[codes]
    arguments["observations"] = (
        np.where(numbers < 0, np.nan, numbers) if (numbers < 0).any() else numbers
    )


def _follow_rows(call: Translation) -> None:
    arguments, model, groups = call.arguments, _model_of(call), call.groups
    order = None if groups is None else groups.order
    if order is not None and model and has_matrix_for_each_row(model, arguments["lengths"]):
        if model._log_matrices.shape[1] < len(order):
            raise ValueError("With by, transition needs a matrix for the table's last row too.")
        name = "model" if "model" in arguments else "init"
        arguments[name] = model._with_rows_in(order)
        call.finish = functools.partial(_with_own_matrices, model, order)
    if call.pools is not None:
        arguments["observations"] = as_array(arguments["observations"], "observations")
        arguments["lengths"] = Pooled(arguments["lengths"], call.pools)


def _with_own_matrices(model: Model, order: np.ndarray, result: Any) -> Any:
    """A result in which the matrices, or their gradients, are in the table's order again."""
    if isinstance(result, ValueAndGradient):
        slopes = result.gradient["transition"]
        result.gradient["transition"] = keys.restored(slopes, order, -3, namespace(slopes))
    if not hasattr(result, "model"):
        return result
    own = model._broadcast_to(result.model.batch_shape)
    own = result.model._replace(transition=own.transition, log_transition=own.log_transition)
    return result._replace(model=own) if isinstance(result, EMStep) else replace(result, model=own)


SEQUENCES = Roles(
    "observations",
    ("predictors", "transition_predictors", "trials", "offset", "sample_weight"),
    records=("model", "init", "after"),
    after_columns=_read_symbols,
    after_rows=_follow_rows,
)
POOLED = SEQUENCES._replace(pools=True)
