"""The families read as one library, and what has been released stays."""

import dataclasses
import inspect
import re

import numpy as np
import pytest

from gpustats import gp, hmm, mixture, smc
from tests.public import CALLABLES, PINNED, signatures
from tests.specimens import specimens

FUNCTIONS = {name: value for name, value in CALLABLES.items() if inspect.isfunction(value)}
COMMON_OPTIONS = {
    "lengths": None,
    "covariates": None,
    "rng": None,
    "progress": True,
    "dtype": None,
    "device": None,
    "check": True,
    "ax": None,
}


def test_the_signatures_are_the_pinned_ones():
    assert list(signatures()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "." in name])
def test_common_options_have_one_order_and_one_default(name):
    parameters = inspect.signature(FUNCTIONS[name]).parameters
    common = [option for option in parameters if option in COMMON_OPTIONS]
    assert common == [option for option in COMMON_OPTIONS if option in parameters]
    for option in (parameters[option] for option in common):
        needs_the_seed = option.name == "rng" and name.endswith("_backward")
        assert option.kind == option.KEYWORD_ONLY
        assert option.default is (option.empty if needs_the_seed else COMMON_OPTIONS[option.name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_has_an_example_and_names_every_argument(name):
    text = inspect.getdoc(FUNCTIONS[name])
    assert "Examples\n--------\n" in text and ">>>" in text
    section = text.partition("Parameters\n----------\n")[2].partition("\n\n")[0]
    headings = " ".join(line for line in section.splitlines() if not line.startswith(" "))
    arguments = {*inspect.signature(FUNCTIONS[name]).parameters} - {"ax"}
    assert not arguments - {*re.findall(r"\w+", headings)}


def test_every_model_and_fit_prints_its_name_in_a_few_lines():
    shown = [v for some in specimens().values() for v in (some if type(some) is list else [some])]
    records = [v for v in shown if dataclasses.is_dataclass(v) and not isinstance(v, gp.Sum)]
    assert len(records) > 20
    for record in records:
        assert type(record).__name__ + "(" in repr(record).partition("\n")[0]
        assert len(repr(record)) < 600


def test_large_parameters_print_as_their_shapes():
    models = [
        mixture.Model(np.full(100, 0.01), np.zeros((500, 100, 3)), np.ones(100), "spherical"),
        hmm.Model(np.eye(100)[0], np.eye(100), hmm.Poisson(np.ones((500, 100, 1)))),
        gp.RBF(variance=np.arange(1, 501)),
        smc.stochastic_volatility(mu=np.arange(500)),
    ]
    for model in models:
        assert "(500," in repr(model) and len(repr(model)) < 400
