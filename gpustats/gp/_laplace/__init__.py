"""Counts and classes: a Gaussian at the mode of the latent function, which is Laplace's method."""
