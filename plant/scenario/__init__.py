"""The scenario file's sections and their validation."""
