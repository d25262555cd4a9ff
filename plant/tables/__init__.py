"""Reads signals from tables as historians and spreadsheets export them."""
