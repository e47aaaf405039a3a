"""One fit of a batch, made of a different candidate's for each member."""

from collections.abc import Sequence

import numpy as np

from gpustats._runtime import pieces
from gpustats._runtime.arrays import is_on_gpu, namespace, to_host
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture.model import Model
from gpustats.mixture.results import Fit

_OF_COMPONENTS = "empty", "coincident", "collapsed"


def chosen_fits(fits: Sequence[Fit], choices: np.ndarray) -> Fit:
    """It has the least size and the narrowest covariance type that hold them all."""
    used = np.unique(choices) if choices.size else np.zeros(1, int)
    layouts = [fits[i].model._layout for i in used]
    kinds = {layout.covariance_type for layout in layouts}
    widest = "diag" if all(layout.diagonal for layout in layouts) else "full"
    layout = ParameterLayout(
        max(layouts)[0], layouts[0].n_dims, kinds.pop() if len(kinds) == 1 else widest
    )
    width = max(fits[i].history.shape[-1] for i in used)
    members = [np.flatnonzero(choices == i) for i in used]
    parts = [_padded(fits[i], own, layout, width) for i, own in zip(used, members, strict=True)]
    places, fields = np.concatenate(members).argsort(), {}
    for name in parts[0]:
        whole = np.concatenate([part[name] for part in parts])[places]
        fields[name] = whole.reshape(choices.shape + whole.shape[1:])
        if is_on_gpu(like := getattr(fits[0], name, None)):
            fields[name] = namespace(like).asarray(fields[name])
    log_weights, means, covariances = map(fields.pop, ("log_weights", "means", "covariances"))
    return Fit(Model._of(log_weights, means, covariances, layout.covariance_type), **fields)


def _padded(
    fit: Fit, members: np.ndarray, layout: ParameterLayout, width: int
) -> dict[str, np.ndarray]:
    """Those members' arrays. The components that are added copy the last, and have no weight."""
    own, n_axes = fit.model._layout, len(fit.batch_shape)
    fields = {
        name: to_host(values).reshape(-1, *values.shape[n_axes:])[members]
        for name, values in (fit._fields() | fit.model._fields()).items()
        if name not in ("model", "weights", "covariance_type")
    }
    components = np.arange(layout.n_components).clip(max=own.n_components - 1)
    is_added = np.arange(layout.n_components) >= own.n_components
    matrices = own.as_matrices(fields["covariances"])
    matrices = matrices[:, components.clip(max=matrices.shape[1] - 1)]
    if own.diagonal and not layout.diagonal:
        matrices = matrices[..., None] * np.eye(layout.n_dims)
    return (
        fields
        | {name: fields[name][:, components] & ~is_added for name in _OF_COMPONENTS}
        | {
            "log_weights": fields["log_weights"][:, components] - np.where(is_added, np.inf, 0),
            "means": fields["means"][:, components],
            "covariances": layout.as_covariances(matrices),
            "history": pieces.widened(fields["history"], width),
        }
    )
