"""L-BFGS on the device."""

from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import KernelFile, by_value, ceil_div
from gpustats.gp._records import Rule, Search

_LBFGS = KernelFile("gp/lbfgs.cu")


def advance(search: Search, found: Array, rule: Rule) -> None:
    sizes = len(found), len(search.free), found.shape[1]
    _LBFGS("advance")(ceil_div(len(found), 64), 64, *search, found, *sizes, by_value(*rule))
