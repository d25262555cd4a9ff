"""The scan loop, and the state that persists across cycles and runs."""
