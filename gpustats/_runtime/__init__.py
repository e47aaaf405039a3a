"""What every family stands on: arrays, devices, pieces, kernels, random numbers and checks."""
