"""Refits the plant of a trained scenario to recordings from the equipment."""
