import pickle

import numpy as np
import pytest
from sklearn import gaussian_process
from sklearn.gaussian_process import kernels as k
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gpustats import NumericalWarning
from gpustats.gp import GaussianProcessRegressor
from tests.accuracy import assert_close
from tests.gp.problems import random_data

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def both(x, y, kernel, device="cpu", **options):
    return (
        GaussianProcessRegressor(kernel, device=device, **options).fit(x, y),
        gaussian_process.GaussianProcessRegressor(kernel, **options).fit(x, y),
    )


def assert_alike(ours, theirs, x_new):
    for name in ("L_", "alpha_", "y_train_", "log_marginal_likelihood_value_"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    assert_close(ours.predict(x_new), theirs.predict(x_new))
    for flag in ({"return_std": True}, {"return_cov": True}):
        for pair in zip(ours.predict(x_new, **flag), theirs.predict(x_new, **flag), strict=True):
            assert_close(*pair)
    theta = theirs.kernel_.theta + 0.1
    for pair in zip(
        *(own.log_marginal_likelihood(theta, True) for own in (ours, theirs)), strict=True
    ):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("kernel", "n_dims"),
    [
        (None, 2),
        (2 * k.RBF([1, 2]) + k.WhiteKernel(0.1, "fixed") + k.DotProduct(0.5), 2),
        (k.Matern([1, 2], nu=0.5) * k.Matern(3, "fixed", nu=2.5) + k.Matern(2, nu=np.inf), 2),
        (k.RationalQuadratic(2, 0.5) + k.DotProduct(0, "fixed") * k.Matern(), 2),
        (k.ExpSineSquared(1.5, 3) * k.ExpSineSquared(2, 5, "fixed"), 1),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_each_kernel_is_translated(rng, kernel, n_dims):
    x, y, x_new = random_data(rng, (), 20, 5, n_dims, offset=0)
    ours, theirs = both(x, y, kernel, alpha=0.1, optimizer=None)
    assert ours.posterior_ is not None
    assert_alike(ours, theirs, x_new)


@pytest.mark.parametrize("outputs", [(), (1,), (3,)])
def test_outputs_normalised_with_noise_for_each_row(device, rng, outputs):
    x, _, x_new = random_data(rng, (), 12, 5, 2, offset=0)
    options = {"alpha": rng.uniform(0.1, 0.2, 12), "normalize_y": True, "optimizer": None}
    ours, theirs = both(x, rng.normal(5, 3, (12, *outputs)), k.RBF(2), device, **options)
    assert_alike(pickle.loads(pickle.dumps(ours)), theirs, x_new)
    np.testing.assert_allclose(ours.sample_y(x_new, 3), theirs.sample_y(x_new, 3), atol=1e-6)


def test_restarts_end_where_scikit_learns_do(device, rng):
    x, y, _ = random_data(rng, (), 20, 0, 2, offset=0)
    ours, theirs = both(
        x, y, k.RBF(1e-3), device, alpha=0.1, n_restarts_optimizer=3, random_state=0
    )
    assert ours.kernel_.theta == pytest.approx(theirs.kernel_.theta, abs=1e-5)


class Wider(k.RBF):
    def __call__(self, X, Y=None, eval_gradient=False):
        return super().__call__(X / 2, None if Y is None else Y / 2, eval_gradient)


@pytest.mark.parametrize(
    "kernel", [k.RBF() ** 2, 2 * k.Matern(nu=1), k.ExpSineSquared(9, 99), Wider()], ids=str
)
def test_other_kernels_work_through_their_own_call_with_one_warning(rng, kernel):
    x, y, x_new = random_data(rng, (), 12, 5, 2, offset=0)
    with pytest.warns(UserWarning, match="cannot translate") as caught:
        ours, theirs = both(x, y, kernel, alpha=0.5, optimizer=None)
        assert_alike(ours, theirs, x_new)
    assert len(caught) == 1
    assert_close(
        ours.set_params(kernel=k.RBF()).fit(x, y).L_,
        both(x, y, k.RBF(), alpha=0.5, optimizer=None)[1].L_,
    )


def test_an_alpha_that_rounding_swallows_gets_jitter_and_says_so():
    with pytest.warns(NumericalWarning, match="jitter"):
        fitted = GaussianProcessRegressor(1e8 * k.RBF(), optimizer=None, device="cpu").fit(
            [[0], [0]], [1, 1]
        )
    assert fitted.predict([[0]]) == pytest.approx(1)


def test_points_on_the_gpu_give_results_there(cupy, rng):
    x, y, x_new = random_data(rng, (), 12, 5, 2, offset=0)
    fitted = GaussianProcessRegressor(k.RBF(), optimizer=None).fit(cupy.asarray(x), cupy.asarray(y))
    assert_close(
        fitted.predict(cupy.asarray(x_new), return_std=True)[1].get(),
        fitted.predict(x_new, True)[1],
    )


def test_in_a_pipeline_and_a_grid_search(rng):
    x, y, _ = random_data(rng, (), 60, 0, 1)
    pipeline = make_pipeline(StandardScaler(), GaussianProcessRegressor(k.RBF(), device="cpu"))
    search = GridSearchCV(pipeline, {"gaussianprocessregressor__alpha": [0.1, 100]}, cv=3).fit(x, y)
    assert search.best_index_ == 0 and search.best_score_ > 0.5


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::gpustats.NumericalWarning", "ignore:Skipping check")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scikit_learns_estimator_checks(device):
    results = check_estimator(GaussianProcessRegressor(device=device))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_every_parameter_of_scikit_learns_is_taken_and_n_jobs_changes_nothing():
    theirs = gaussian_process.GaussianProcessRegressor().get_params()
    theirs |= {"alpha": None, "n_restarts_optimizer": None}
    assert theirs.items() <= GaussianProcessRegressor().get_params().items()
    x, options = np.arange(12.0)[:, None], {"n_restarts_optimizer": 2, "random_state": 0}
    one, many = (
        GaussianProcessRegressor(alpha=0.1, n_jobs=n, device="cpu", **options).fit(x, np.sin(x))
        for n in (None, -1)
    )
    assert one.kernel_ == many.kernel_ and many.get_params()["n_jobs"] == -1
