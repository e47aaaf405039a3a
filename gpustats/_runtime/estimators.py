"""What the drop-in classes share. Only they import this, and with it scikit-learn."""

from typing import Any

import numpy as np

from gpustats._runtime import frames

try:
    from sklearn.utils import check_random_state
except ImportError as error:
    raise ImportError(
        'The estimator classes need scikit-learn: pip install "scikit-learn>=1.6"'
    ) from error


def by_name(estimator: Any, X: Any) -> Any:
    """A data frame with the columns that the estimator was fitted to, in that order."""
    names = getattr(estimator, "feature_names_in_", None)
    return X if names is None else frames.in_order(X, tuple(names), "X")


def rng_from(random_state: Any) -> int | np.random.Generator:
    """Our `rng` for scikit-learn's `random_state`."""
    if isinstance(random_state, np.random.Generator):
        return random_state
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))
