"""Learn what small patches of one photograph look like, and restore the pixels lost from another.

The photographs ship with scikit-learn, which credits danielbuechele and vultilion (CC BY 2.0).
Usage: python examples/patches.py [number of patches to learn from]
"""

import sys
import time

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_image

import gpustats
from gpustats import mixture

SIDE, LOST = 4, 0.3


def patches_of(name: str, step: int, rng: np.random.Generator) -> np.ndarray:
    """Grey patches as rows. Noise of one grey level keeps components off the flat ones."""
    grey = load_sample_image(name).mean(axis=2)
    grey += rng.uniform(-0.5, 0.5, grey.shape)
    return sliding_window_view(grey, (SIDE, SIDE))[::step, ::step].reshape(-1, SIDE**2)


def main(n_patches: int | None = None) -> dict[str, float]:
    """Returns the error of each way to restore the pixels, in grey levels."""
    rng, device = np.random.default_rng(0), gpustats.default_device()
    known = rng.permutation(patches_of("china.jpg", 1, rng))
    known = known[: n_patches or (None if device == "cuda" else 20_000)]

    started = time.perf_counter()
    sizes = [k for k in (1, 4, 16, 64) if 500 * k <= len(known)]
    selection = mixture.select(known, sizes, covariance_type=["full", "diag"], tol=1e-2, rng=0)
    seconds = time.perf_counter() - started
    print(f"{len(selection.fits)} mixtures of {len(known):,} patches in {seconds:.1f} s ({device})")
    table = selection.table
    for k, kind, bic in zip(
        table["n_components"], table["covariance_type"], table["bic"], strict=True
    ):
        print(f"  {k:3} {kind:5} BIC {bic:14,.0f}")

    truth = patches_of("flower.jpg", SIDE, rng)
    lost = rng.random(truth.shape) < LOST
    damaged = np.where(lost, np.nan, truth)
    guesses = {
        "the patch's mean": np.nanmean(damaged, axis=1, keepdims=True),
        "the best mixture": mixture.impute(damaged, selection.best.model),
    }
    errors = {name: np.sqrt(np.mean((g - truth)[lost] ** 2)) for name, g in guesses.items()}
    for name, error in errors.items():
        print(f"Restoring {LOST:.0%} of the pixels from {name}: off by {error:.1f} grey levels")
    return errors


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
