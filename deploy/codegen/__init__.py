"""Generates code for the PLC."""
