"""The primitives on the GPU."""

from gpustats._latent._cuda.acceleration import Climber, climb_bytes, prepare_climbs
from gpustats._latent._cuda.passes import costs, expect, maximise, plan

__all__ = ["Climber", "climb_bytes", "costs", "expect", "maximise", "plan", "prepare_climbs"]
