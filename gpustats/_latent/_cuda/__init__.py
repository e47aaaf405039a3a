"""The primitives on the GPU."""

from gpustats._latent._cuda.acceleration import Climber, climb_bytes, prepare_climbs
from gpustats._latent._cuda.passes import costs, expect, plan
from gpustats._latent._cuda.updates import complete, maximise, prepare_updates

__all__ = [
    "Climber",
    "climb_bytes",
    "complete",
    "costs",
    "expect",
    "maximise",
    "plan",
    "prepare_climbs",
    "prepare_updates",
]
