"""The primitives in NumPy. They run on a CPU, and the kernels are tested against them."""

from gpustats._latent._reference.expectation import costs, expect, plan
from gpustats._latent._reference.maximisation import maximise

__all__ = ["costs", "expect", "maximise", "plan"]
