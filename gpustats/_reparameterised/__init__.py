"""Gaussian draws, their gradients and variational fits, which `normal` and `infer` call."""
