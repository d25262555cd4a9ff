"""A simulated plant behind a soft PLC."""
