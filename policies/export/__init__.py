"""Exports the policy file, with the guard's thresholds."""
