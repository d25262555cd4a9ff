"""The user's input: scenario files, equipment files and logs, with their expressions and units."""
