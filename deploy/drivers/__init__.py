"""Drivers: how each protocol reaches equipment, and the tag handling that they share."""
