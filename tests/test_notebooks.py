"""The notebooks run, small on the CPU and whole on a GPU, and their prose holds."""

import json

import numpy as np
import pytest
from matplotlib import pyplot as plt

from tests.processes import ROOT

pytestmark = pytest.mark.long


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", request.param)

    def variables(name):
        found = {}
        for cell in json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), found)
        return found

    yield variables
    plt.close("all")


@pytest.mark.filterwarnings("ignore:Pareto k is above 0.7 for members")
def test_normal(run):
    found = run("normal")
    assert found["middle"].argmax() == 0 and (found["low"] > 0).tolist() == [True] * 4 + [False]
    assert found["fit"].pareto_k < 0.7 and found["fits"].converged.all()


@pytest.mark.filterwarnings("ignore:The fit is degenerate for member")
def test_mixture(run):
    found = run("mixture")
    assert found["agreement"].shape == (3, 3) and found["agreement"].max().sum() >= 170
    assert (found["by_chance"] >= found["observed"]).mean() < 0.001


def test_hmm(run):
    found = run("hmm")
    lags = found["starts"].year - np.array([1960, 1969, 1973, 1980, 1981, 1990, 2001, 2007])
    assert set(lags) <= {0, 1}
    assert found["low"] < found["quarters"](found["fit"].model) < found["high"]


def test_gp(run):
    found = run("gp")
    by_year = found["errors"].groupby(found["errors"].index.year)
    assert by_year.mean().between(-3, 0).all() and by_year.std().max() < 0.7
    assert 0.8 < found["inside"] < 0.97
    assert found["field"].converged and 0.88 < found["covered"] < 0.98


def test_smc(run):
    found = run("smc")
    assert found["year"] == 1899
    assert found["surface"].max() > found["surface"][:, -1].max() + 1


def test_kalman(run):
    found = run("kalman")
    assert (
        found["shocks"].idxmin().strftime("%Y") in ("2008", "2009") and found["shocks"].min() < -3
    )
    assert found["missed"] < -3 and found["fits"].converged.all()
    assert 0.85 < found["inside"].mean() < 0.99


def test_infer(run):
    found = run("infer")
    assert found["fits"]["unlike"].aic < found["fits"]["alike"].aic - 100
    assert found["residuals"].std()["alike"] > 1.3 > 1.1 > found["residuals"].std()["unlike"]
    assert 0.15 < found["chains"].mean["spread"] < 0.25 and 0.9 < found["covered"] < 0.98
