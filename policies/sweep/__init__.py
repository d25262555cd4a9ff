"""Hyperparameter sweeps: the search space, the scheduling of runs on Ray, and their ranking."""
