"""Every public function and class. `python -m tests.public` pins their signatures."""

import importlib
import inspect
from pathlib import Path

MODULES = ["", "distributions", "normal", "mixture", "hmm", "gp", "smc", "kalman", "infer", "plot"]
ESTIMATORS = {
    "mixture": ["GaussianMixture"],
    "hmm": ["CategoricalHMM", "GaussianHMM", "GMMHMM", "MultinomialHMM", "PoissonHMM"],
    "gp": ["GaussianProcessRegressor"],
}
PINNED = Path(__file__).with_name("signatures.txt")


def _callables(name, names=None):
    module = importlib.import_module(f"gpustats.{name}".rstrip("."))
    values = {f"{name}.{own}".lstrip("."): getattr(module, own) for own in names or module.__all__}
    return {
        own: value
        for own, value in values.items()
        if inspect.isclass(value) or inspect.isfunction(value)
    }


CALLABLES = {own: value for name in MODULES for own, value in _callables(name).items()}


def signatures():
    """A line for each function, class, method and attribute of ours."""
    everything = dict(CALLABLES)
    for family, names in ESTIMATORS.items():
        everything |= _callables(family, names)
    for name, value in everything.items():
        yield name + _arguments(value)
        if inspect.isclass(value):
            yield from (f"{name}.{member}" for member in _members(value))


def _arguments(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return f" is a {value.__base__.__name__}"
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature([p for p in bare if not p.name.startswith("_")]))


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("gpustats")]
    fields = getattr(kind, "__dataclass_fields__", ())
    for name in sorted({name for base in ours for name in vars(base)} | {*fields}):
        if not name.startswith(("_", "set_")):  # scikit-learn adds the `set_*_request` methods.
            member = getattr(kind, name, None)
            is_method = inspect.isroutine(member) and callable(member)
            yield name + (_arguments(member) if is_method else "")


if __name__ == "__main__":
    PINNED.write_text("\n".join(signatures()) + "\n")
