"""Assigning nodes to partitions."""
