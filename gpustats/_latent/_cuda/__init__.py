"""The primitives on the GPU."""

from gpustats._latent._cuda.passes import costs, expect, maximise, plan

__all__ = ["costs", "expect", "maximise", "plan"]
