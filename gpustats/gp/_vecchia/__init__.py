"""Vecchia's approximation: each point is conditioned on a few neighbours that come before it."""
