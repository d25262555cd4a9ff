"""The operator's interfaces: terminal, live page and metrics."""
