"""From tables to a stored dataset: sources, ids, partitions, splits, arrays."""
