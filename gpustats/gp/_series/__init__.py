"""The solver for one column, which is a Kalman filter and takes linear time."""
