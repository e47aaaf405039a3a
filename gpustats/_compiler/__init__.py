"""NumPy code to a graph; its derivatives; and the graph as CUDA source, or played back in NumPy."""
