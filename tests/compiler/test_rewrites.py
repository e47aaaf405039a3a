"""Forms that round to 0 or 1 in NumPy keep their logarithms when they are traced."""

import numpy as np
from scipy import special, stats

from gpustats import distributions as dist
from tests.accuracy import assert_log_close
from tests.compiler.running import computing, run

# Each is traced, and held to the exact form beside it.
FORMS = [
    (lambda x: dist.Bernoulli(special.expit(x)).logpdf(0), lambda x: special.log_expit(-x)),
    (lambda x: dist.Bernoulli(special.expit(x)).logpdf(1), special.log_expit),
    (lambda x: dist.Bernoulli(1 / (1 + np.exp(-x))).logpdf(0), lambda x: special.log_expit(-x)),
    (lambda x: np.log(1 - np.exp(x) / (np.exp(x) + 1)), lambda x: special.log_expit(-x)),
    (lambda x: dist.Bernoulli(special.ndtr(x)).logpdf(0), stats.norm.logsf),
    (lambda x: dist.Bernoulli(1 - np.exp(-abs(x))).logpdf(0), lambda x: -abs(x)),
    (lambda x: np.log(1 + np.exp(9 * x)), lambda x: np.logaddexp(0, 9 * x)),
    (
        lambda x: dist.Binomial(5, special.expit(x)).logpdf(2),
        lambda x: np.log(10) + 2 * special.log_expit(x) + 3 * special.log_expit(-x),
    ),
]
MODEL = computing(lambda x: [form(x) for form, _ in FORMS], 1)


def test_logs_of_probabilities_near_one(device, dtype):
    x = np.array([-80, -40, -1.5, 0, 2, 40, 80])
    found = run(MODEL, x, dtype=dtype, device=device)
    assert_log_close(found, np.stack([exact(x) for _, exact in FORMS], axis=1), dtype)
    assert found[5, 0] == -40
