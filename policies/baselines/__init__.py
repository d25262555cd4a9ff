"""Designs and tunes the classical controllers."""
