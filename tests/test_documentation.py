"""The examples in docstrings, pages and examples/ run as written."""

import doctest
import importlib
import re
import runpy

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

from gpustats import gp, normal, smc
from tests.accuracy import assert_close
from tests.processes import ROOT

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "gpustats").rglob("*.py"))
    if ">>>" in path.read_text()
]
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    result = doctest.testmod(importlib.import_module(name), extraglobs={"np": np, "normal": normal})
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_run_without_errors_or_warnings(page, monkeypatch, recwarn):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec("".join(blocks), {"__name__": "__main__"})
    assert not recwarn, [str(warning) for warning in recwarn]


@pytest.mark.long
def test_the_tour_agrees_with_its_oracles(device, monkeypatch, capsys):
    monkeypatch.setenv("GPUSTATS_DEVICE", device)
    assert runpy.run_path(str(ROOT / "examples" / "tour.py"))["main"]() == 0
    assert capsys.readouterr().out.count(f"gpustats, {device}") == 7


@pytest.mark.parametrize("wrong", [0.0, np.nan])
def test_the_tour_fails_on_a_wrong_answer(monkeypatch, wrong):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    monkeypatch.setattr("gpustats.hmm.log_likelihood", lambda *_: wrong)
    assert runpy.run_path(str(ROOT / "examples" / "tour.py"))["main"]() == 1


@pytest.mark.long
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_mixture_restores_a_photograph(monkeypatch, where):
    monkeypatch.setenv("GPUSTATS_DEVICE", where)
    errors = runpy.run_path(str(ROOT / "examples" / "patches.py"))["main"](4000)
    assert errors["the best mixture"] < 0.75 * errors["the patch's mean"]


@pytest.mark.long
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_genome_is_read_and_segmented(monkeypatch, tmp_path, where):
    monkeypatch.setenv("GPUSTATS_DEVICE", where)
    example = runpy.run_path(str(ROOT / "examples" / "genome.py"))
    bases, states = example["simulated_genome"]()
    letters = "".join(np.array(list("ACGT"))[bases])
    (tmp_path / "two.fa").write_text(
        f">one a note\n{letters[:9000]}\n>two\nN{letters[9001:].lower()}\n"
    )
    records = example["read_fasta"](tmp_path / "two.fa")
    assert list(records) == ["one", "two"] and records["two"][0] == example["UNKNOWN"]
    fit, paths = example["segment"](records, 2)
    rich = fit.model.emission.probabilities[:, 1:3].sum(axis=1).argmax()
    assert ((np.concatenate(paths) == rich) == states).mean() > 0.97


@pytest.mark.long
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_survey_is_read_and_examined(monkeypatch, tmp_path, where):
    monkeypatch.setenv("GPUSTATS_DEVICE", where)
    example = runpy.run_path(str(ROOT / "examples" / "light_curves.py"))
    example["simulated_survey"](80).to_csv(tmp_path / "survey.csv")
    survey = example["read_survey"](tmp_path / "survey.csv")
    stars, bad = example["examine"](survey)
    assert ((stars["gain"] > example["EVIDENCE"]) == survey.groupby("id")["varies"].first()).all()
    assert bad.sum() > survey["spoilt"].sum() / 2 and (bad & ~survey["spoilt"]).sum() <= 1


@pytest.mark.long
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_regimes_show_the_great_moderation(monkeypatch, where):
    monkeypatch.setenv("GPUSTATS_DEVICE", where)
    example = runpy.run_path(str(ROOT / "examples" / "regimes.py"))
    summary, rows = example["examine"](example["us_growth"]())
    output = rows[(rows["series"] == "realgdp") & (rows["year"] < 2007)]
    turbulent = output.groupby(output["year"] >= 1985)["turbulent"].mean()
    assert turbulent[False] > 0.8 and turbulent[True] < 0.2
    assert (summary["calm +-"] < summary["calm"] / 2).all() and (summary["normality"] > 0.01).all()


@pytest.mark.long
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_autoencoder_learns_digits(monkeypatch, where):
    monkeypatch.setenv("GPUSTATS_DEVICE", where)
    elbos = runpy.run_path(str(ROOT / "examples" / "autoencoder.py"))["main"](30)
    assert elbos["last"] > elbos["pixels alone"] + 1 > elbos["first"]
    assert elbos["last"] < elbos["evidence"] < elbos["last"] + 2


def test_the_autoencoders_gradients_are_its_elbos(monkeypatch, rng):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    example = runpy.run_path(str(ROOT / "examples" / "autoencoder.py"))
    model, images = example["Autoencoder"](np, rng, float), rng.integers(2, size=(5, 64))
    for weights, gradient in zip(model.weights, model.elbo(images, 0)[1], strict=True):
        direction, elbos = 1e-6 * rng.standard_normal(weights.shape), []
        for steps in (1, -2):
            weights += steps * direction
            elbos.append(model.elbo(images, 0)[0])
        weights += direction
        assert (elbos[0] - elbos[1]) / 2 == pytest.approx((gradient * direction).sum(), rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_us_growth_grew_calmer_after_1984(monkeypatch, tmp_path, where):
    monkeypatch.setenv("GPUSTATS_DEVICE", where)
    example = runpy.run_path(str(ROOT / "examples" / "volatility.py"))
    rows = (f"{year},{level}" for year, level in zip(*example["read_levels"](None), strict=True))
    (tmp_path / "levels.csv").write_text("\n".join(["year,level", *rows, "2009,"]))
    years, levels = example["read_levels"](tmp_path / "levels.csv")
    _, scales = example["examine"](100 * np.diff(np.log(levels)), n_chains=4, n_draws=60)
    years = years[1:].astype(int)
    assert scales[(years > 1984) & (years < 2007)].mean() < 0.7 * scales[years < 1984].mean()


def test_the_classes_that_extend_the_package_are_right(device, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    page = (ROOT / "docs" / "extending.md").read_text()
    exec(
        "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), own := {"__name__": __name__}
    )
    gumbel, theirs, floods = own["Gumbel"](3, 0.5), stats.gumbel_r(3, 0.5), own["floods"]
    assert_close(
        [gumbel.logpdf(floods), gumbel.cdf(floods)], [theirs.logpdf(floods), theirs.cdf(floods)]
    )
    assert stats.kstest(gumbel.sample(5000, rng=0), theirs.cdf).pvalue > 1e-3
    assert_close(smc.filter(floods, own["river"], rng=0, device=device).mean, own["levels"])

    fit, sites, height = own["fit"], own["sites"], own["height"]
    r = cdist(*[sites / fit.covariance.lengthscale] * 2)
    matrix = fit.covariance.variance * np.where(r < 1, (1 - r) ** 4 * (4 * r + 1), 0)
    exact = stats.multivariate_normal(np.full(60, fit.mean), matrix + fit.noise * np.eye(60))
    offsets = {"noise": fit.noise, "mean": fit.mean, "device": device}
    value, gradient = gp.log_marginal_likelihood_and_gradient(
        sites, height, fit.covariance, **offsets
    )
    assert (
        value == pytest.approx(exact.logpdf(height)) and abs(gradient["lengthscale"]).max() < 1e-2
    )
