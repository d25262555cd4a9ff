"""Reads and edits YAML documents, and validates their fields."""
