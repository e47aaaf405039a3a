"""Mixtures and hidden Markov models of any distribution. docs/architecture.md has the plan.

A *class* is a mixture's component or a chain's state. All arithmetic is in float64.
"""
