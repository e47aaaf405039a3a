"""Linear-Gaussian state-space models and their exact recursions, for the families that use them."""
