"""Train a variational autoencoder on handwritten digits, with CuPy or NumPy and no framework.

The digits ship with scikit-learn, which credits E. Alpaydin and the UCI repository.
Usage: python examples/autoencoder.py [epochs]
"""

import sys
from typing import Any

import numpy as np
from scipy.special import logsumexp
from sklearn.datasets import load_digits

import gpustats
from gpustats import normal

PIXELS, HIDDEN, LATENT = 64, 64, 6
BATCH, RATE, HELD_OUT = 100, 5e-3, 297

Array = Any


class Network:
    """One hidden layer, with its backward pass."""

    def __init__(
        self, xp: Any, rng: np.random.Generator, dtype: type, inputs: int, outputs: int
    ) -> None:
        first = rng.standard_normal((inputs, HIDDEN)) / inputs**0.5
        second = rng.standard_normal((HIDDEN, outputs)) / HIDDEN
        self.xp = xp
        self.weights = [
            xp.asarray(array, dtype)
            for array in (first, np.zeros(HIDDEN), second, np.zeros(outputs))
        ]

    def __call__(self, x: Array) -> Array:
        first, first_bias, second, second_bias = self.weights
        self.x, self.hidden = x, self.xp.tanh(x @ first + first_bias)
        return self.hidden @ second + second_bias

    def backward(self, grad: Array) -> tuple[Array, list[Array]]:
        """The gradients for the last call's input, and for the weights."""
        inner = grad @ self.weights[2].T * (1 - self.hidden**2)
        by_weights = [self.x.T @ inner, inner.sum(axis=0), self.hidden.T @ grad, grad.sum(axis=0)]
        return inner @ self.weights[0].T, by_weights


class Autoencoder:
    def __init__(self, xp: Any, rng: np.random.Generator, dtype: type = np.float32) -> None:
        self.xp = xp
        self.encoder = Network(xp, rng, dtype, PIXELS, 2 * LATENT)
        self.decoder = Network(xp, rng, dtype, LATENT, PIXELS)
        self.weights = self.encoder.weights + self.decoder.weights

    def encode(self, images: Array) -> tuple[Array, Array]:
        code = self.encoder(images)
        return code[:, :LATENT], code[:, LATENT:]

    def decode(self, z: Array, images: Array) -> tuple[Array, Array]:
        """The images' log-likelihoods, and the probability of ink in each pixel."""
        logits = self.decoder(z)
        softplus = self.xp.logaddexp(0, logits)
        return (images * logits - softplus).sum(axis=-1), self.xp.exp(logits - softplus)

    def elbo(self, images: Array, seed: int) -> tuple[Array, list[Array]]:
        """The ELBO per image, and its gradient for each of the weights."""
        mean, log_var = self.encode(images)
        z, _ = normal.sample(mean, log_var, rng=seed)
        log_likelihood, ink = self.decode(z, images)
        elbo = (log_likelihood - normal.kl_divergence(mean, log_var)).mean()

        by_z, by_decoder = self.decoder.backward((images - ink) / len(images))
        drawn = normal.sample_backward(by_z, 0, mean, log_var, rng=seed)
        prior = normal.kl_divergence_backward(-1 / len(images), mean, log_var)
        by_code = self.xp.hstack([drawn.mean + prior.mean, drawn.log_var + prior.log_var])
        return elbo, self.encoder.backward(by_code)[1] + by_decoder

    def evidence(self, images: Array, n_samples: int = 200) -> float:
        """The log-likelihood per image, by importance sampling from the encoder."""
        z, log_q = normal.sample(*self.encode(images), n_samples=n_samples, rng=0)
        log_weights = self.decode(z, images)[0] + normal.logpdf(z, 0.0, 0.0) - log_q
        return logsumexp(log_weights.tolist(), axis=0, b=1 / n_samples).mean()


def main(epochs: int = 100) -> dict[str, float]:
    """Returns scores of the held-out images, in nats each."""
    xp, rng = np, np.random.default_rng(0)
    if gpustats.default_device() == "cuda":
        import cupy as xp
    images = rng.permutation(load_digits().data > 7).astype(np.float32)
    ink = (images[HELD_OUT:].sum(axis=0) + 1) / (len(images) - HELD_OUT + 2)
    alone = np.log(np.where(images[:HELD_OUT], ink, 1 - ink)).sum(axis=1).mean()
    held_out, known = xp.asarray(images[:HELD_OUT]), xp.asarray(images[HELD_OUT:])

    model, step = Autoencoder(xp, rng), 0
    moments = [(xp.zeros_like(weights), xp.zeros_like(weights)) for weights in model.weights]
    elbos = [float(model.elbo(held_out, 0)[0])]
    for epoch in range(1, epochs + 1):
        for rows in xp.asarray(rng.permutation(len(known))).reshape(-1, BATCH):
            _, gradients = model.elbo(known[rows], seed=(step := step + 1))
            rate = RATE * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
            for weights, gradient, (first, second) in zip(
                model.weights, gradients, moments, strict=True
            ):
                first += 0.1 * (gradient - first)
                second += 0.001 * (gradient**2 - second)
                weights += rate * first / (xp.sqrt(second) + 1e-8)
        elbos.append(float(model.elbo(held_out, 0)[0]))
        if epoch in (1, epochs) or epoch % 20 == 0:
            print(
                f"Epoch {epoch:3}: the ELBO of a held-out digit is {elbos[-1]:.2f} ({xp.__name__})"
            )

    evidence = model.evidence(held_out)
    print(f"Its log-likelihood is about {evidence:.2f}; independent pixels give {alone:.2f}.")
    return {"first": elbos[0], "last": elbos[-1], "evidence": evidence, "pixels alone": alone}


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
