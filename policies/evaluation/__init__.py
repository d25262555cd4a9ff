"""Acceptance, robustness and fault injection."""
