"""Turning table columns into stored arrays: features, labels, times and splits."""
