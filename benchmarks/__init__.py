"""Our public calls timed beside the same work in JAX and PyTorch. Run `python -m benchmarks`."""
