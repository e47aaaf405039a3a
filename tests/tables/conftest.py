import numpy as np
import pytest

KEYS = np.array(["pear", "apple", "fig"])


@pytest.fixture(params=["pandas", "polars", "pyarrow"])
def frame(request):
    """Makes a data frame of one library from columns."""
    library = pytest.importorskip(request.param)
    return library.table if request.param == "pyarrow" else library.DataFrame


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


class Shuffled:
    """Three groups whose rows are mixed up, and the same rows sorted and packed by hand."""

    def __init__(self, rng):
        self.codes = rng.permutation(np.repeat([0, 1, 2], [30, 50, 40]))
        self.key = KEYS[self.codes]
        self.order, self.lengths = self.key.argsort(kind="stable"), [50, 40, 30]
        self.t = np.sort(rng.uniform(0, 30, 120))
        self.x = rng.normal(size=(120, 2)) * [1, 20] + 9 * self.codes[:, None]
        self.x[:, 0] += 7 * (self.t // 5 % 2)
        self.y = np.sin(self.t / (1 + self.codes)) + 0.1 * rng.normal(size=120)

    def columns(self, *names):
        every = {"key": self.key, "size": self.x[:, 0], "glow": self.x[:, 1]}
        every |= {"t": self.t, "y": self.y}
        return {name: every[name] for name in names or every}


@pytest.fixture
def data(rng):
    return Shuffled(rng)
