"""The guard: all safety decisions of the loop. It uses no clock, socket or disk."""
