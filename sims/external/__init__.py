"""Plants given as external code: FMUs, Python classes and Gymnasium environments."""
