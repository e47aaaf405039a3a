"""The primitives in NumPy. They run on a CPU, and the kernels are tested against them."""

from gpustats._latent._reference.expectation import costs, expect, plan
from gpustats._latent._reference.maximisation import complete, maximise

__all__ = ["complete", "costs", "expect", "maximise", "plan"]
