"""A Dask cluster of two worker processes on this machine. They use its GPU if it has one."""

import contextlib
import os
from functools import partial

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, SchedulerPlugin, WorkerPlugin, get_task_stream, wait

from gpustats import gp, hmm, mixture, smc
from tests.accuracy import assert_close
from tests.gp.problems import Wendland
from tests.results import assert_same

pytestmark = pytest.mark.long

SIZES = (9000, 0, 15_001, 1, 5998, 10_000, 0, 8000, 7000, 5000)
OPTIONS = {"max_iter": 6, "tol": 0, "n_init": 2, "rng": 1}


@pytest.fixture
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "memory_limit": None}
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as local, Client(local) as client:
        yield client


def rows_of(number, size):
    rng = np.random.default_rng(number)
    return rng.standard_normal((size, 8)) + 3 * (np.arange(size) // 50 % 3)[:, None]


def made_on_the_workers():
    make = dask.delayed(rows_of)
    parts = [da.from_delayed(make(i, n), (n, 8), float) for i, n in enumerate(SIZES)]
    return da.concatenate(parts).persist(), np.concatenate(
        [rows_of(*pair) for pair in enumerate(SIZES)]
    )


class Killer(WorkerPlugin):
    """Ends one worker's process, once, as it starts its twentieth task."""

    def __init__(self, path):
        self.path, self.started = path, 0

    def transition(self, key, start, finish, **_):
        self.started += finish == "executing"
        if self.started == 20:
            with contextlib.suppress(FileExistsError):
                self.path.touch(exist_ok=False)
                os._exit(1)


@pytest.mark.parametrize("family", [mixture, hmm], ids=["mixture", "hmm"])
def test_a_fit_is_the_same_though_a_worker_dies_during_it(cluster, family, tmp_path):
    lazy, rows = made_on_the_workers()
    calm = family.fit(lazy, 3, **OPTIONS)
    assert_same(calm, family.fit(rows, 3, **OPTIONS, device="cpu"))

    before = cluster.nthreads().keys()
    cluster.register_plugin(Killer(tmp_path / "done"))
    troubled = family.fit(lazy, 3, **OPTIONS)
    assert (tmp_path / "done").exists() and before - cluster.nthreads().keys()
    np.testing.assert_array_equal(troubled.history, calm.history)
    assert_same(troubled, calm)


@pytest.mark.parametrize("family", [mixture, hmm], ids=["mixture", "hmm"])
def test_only_statistics_and_bounded_samples_leave_a_chunk(cluster, family):
    lazy, rows = made_on_the_workers()
    wait(lazy)
    with get_task_stream(cluster) as stream:
        family.fit(lazy, 3, max_iter=2, tol=0, rng=1)
    sizes = [task["nbytes"] for task in stream.data]
    assert len(sizes) > 20 and max(sizes) < 4200 * rows[0].nbytes  # A race samples about 4,096.


def bytes_to_the_workers(cluster):
    return cluster.run_on_scheduler(lambda dask_scheduler: dask_scheduler.sent_bytes)


class Meter(SchedulerPlugin):
    """Adds up the pickled sizes of the tasks that reach the scheduler."""

    def start(self, scheduler):
        scheduler.sent_bytes = 0

    def update_graph(self, scheduler, *, tasks, **_):
        specs = [scheduler.tasks[key].run_spec for key in tasks if key in scheduler.tasks]
        new = [spec for spec in specs if spec and scheduler.tasks[spec.key].state == "released"]
        scheduler.sent_bytes += len(cloudpickle.dumps(new))


def test_weights_and_lengths_from_the_host_travel_once(cluster):
    lazy, rows = made_on_the_workers()
    cluster.register_plugin(Meter())
    weights, lengths = np.linspace(1, 2, len(rows)), np.full(len(rows) // 2, 2)
    for fit, given in [
        (partial(mixture.fit, sample_weight=weights), weights),
        (partial(hmm.fit, lengths=lengths), lengths),
    ]:
        totals = [bytes_to_the_workers(cluster)]
        for max_iter in (1, 3):
            fit(lazy, 2, max_iter=max_iter, tol=0, rng=1)
            totals.append(bytes_to_the_workers(cluster))
        one, three = np.diff(totals)
        assert one > given.nbytes and three - one < given.nbytes / 2


def test_scoring_works_under_map_blocks(cluster):
    lazy, rows = made_on_the_workers()
    model = mixture.fit(rows[:500], 3, rng=0, device="cpu").model
    scores = lazy.map_blocks(partial(mixture.logpdf, model=model), drop_axis=1, dtype=float)
    assert_close(scores.compute(), mixture.logpdf(rows, model, device="cpu"))


def test_a_batch_is_spread_over_the_workers(cluster, rng):
    times, series = np.linspace(0, 5, 20)[None, :, None], rng.standard_normal((7, 20))
    walk = smc.Model(
        lambda rng, p: 0, lambda x, rng, p, t: rng.normal(x, 1), lambda x, p, t: smc.Normal(x, 1)
    )
    for call in (
        lambda y: gp.fit(times, y, Wendland(), noise=0.5),
        lambda y: smc.filter(y[..., None], walk, rng=0),
        lambda y: hmm.fit(y[..., None] + 9 * (times > 2.5), 2, shared=False, **OPTIONS),
    ):
        assert_same(call(da.from_array(series, ((3, 0, 4), 20))), call(series))
