"""Shadow summaries, wiring checks, plant tests and replay."""
