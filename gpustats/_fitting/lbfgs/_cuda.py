"""L-BFGS on the device."""

from gpustats._fitting.lbfgs._records import Search, StoppingRule
from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import KernelFile, ceil_div
from gpustats._runtime.records import by_value

_LBFGS = KernelFile("fitting/lbfgs.cu")


def advance(search: Search, found: Array, rule: StoppingRule) -> None:
    sizes = len(found), len(search.free), found.shape[1]
    _LBFGS("advance")(
        ceil_div(len(found), 64), 64, *search, found, *sizes, by_value(StoppingRule, *rule)
    )
