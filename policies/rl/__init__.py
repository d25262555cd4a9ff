"""Actors and reinforcement learning algorithms."""
