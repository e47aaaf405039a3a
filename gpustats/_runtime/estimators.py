"""What the drop-in classes share. Only they import this, and with it scikit-learn."""

from typing import Any

import numpy as np

try:
    from sklearn.utils import check_random_state
except ImportError as error:
    raise ImportError(
        'The estimator classes need scikit-learn: pip install "scikit-learn>=1.6"'
    ) from error


def rng_from(random_state: Any) -> int | np.random.Generator:
    """Our `rng` for scikit-learn's `random_state`."""
    if isinstance(random_state, np.random.Generator):
        return random_state
    return int(check_random_state(random_state).randint(2**63, dtype=np.int64))
