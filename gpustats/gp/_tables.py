"""What the functions of `gp` do with tables: named columns, pools, and the order of added rows."""

import numpy as np

from gpustats._runtime.arrays import as_rows
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tabular import Roles, Translation, share_by_pools
from gpustats.gp.model import name_columns


def _extend_order(call: Translation) -> None:
    """The rows of a table that is appended follow those of the first."""
    arguments, posterior = call.arguments, call.arguments["self"]
    before = getattr(posterior._labels, "order", None)
    if before is None and call.groups is None:
        return
    old, lengths = posterior._data.member_rows(), arguments["lengths"]
    counts = as_rows(arguments["x"], "x").shape[-2] if lengths is None else np.asarray(lengths)
    if np.shape(counts) not in ((), old[1].shape):
        return  # `append` refuses them.
    counts, n_old = np.broadcast_to(counts, old[1].shape).astype(np.int64), int(old[1].sum())
    later = call.groups.order if call.groups else None
    places = np.r_[
        np.arange(n_old) if before is None else before,
        n_old + (np.arange(counts.sum()) if later is None else later),
    ]
    new = n_old + counts.cumsum() - counts, counts
    call.remember(order=places[row_numbers(*np.stack([old, new], axis=2).reshape(2, -1))])


def _place_slopes(call: Translation) -> None:
    axis = -1 - len(call.arguments["self"]._data.outputs)
    call.roles = call.roles._replace(by_column={"mean": axis, "variance": axis})


_BESIDE = "y", "point_noise", "predictors", "trials", "offset"
_MOMENTS = {"mean": 0, "variance": 0}
POINTS = Roles(
    "x",
    _BESIDE,
    "x_new",
    outputs="y",
    records=("covariance",),
    per_member={"noise": 0, "noise_init": 0, "mean": 0},
    by_row=_MOMENTS,
    takes_dates=True,
    after_columns=name_columns,
    after_rows=share_by_pools,
)
NEW_POINTS = Roles(
    new="x_new",
    beside_new=("predictors_new",),
    records=("self",),
    by_row=_MOMENTS,
    takes_dates=True,
    keeps_members=True,
)
SLOPES = NEW_POINTS._replace(after_columns=_place_slopes)
MORE_POINTS = Roles(
    "x",
    _BESIDE,
    outputs="y",
    records=("self",),
    takes_dates=True,
    keeps_members=True,
    after_rows=_extend_order,
)
