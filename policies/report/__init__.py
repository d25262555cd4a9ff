"""The data, plots and HTML page of a report."""
