"""What the families share about multivariate Gaussians: covariances, factors and moments."""
