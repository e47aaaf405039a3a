"""What the fits and samplers of several families share."""
