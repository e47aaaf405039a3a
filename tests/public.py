"""Every public function and class. `python -m tests.public` prints their signatures."""

import importlib
import inspect

MODULES = ["", "normal", "mixture", "hmm", "gp", "smc", "plot"]


def _callables(name):
    module = importlib.import_module(f"gpustats.{name}".rstrip("."))
    values = {f"{name}.{own}".lstrip("."): getattr(module, own) for own in module.__all__}
    return {own: value for own, value in values.items() if callable(value)}


CALLABLES = {own: value for name in MODULES for own, value in _callables(name).items()}
