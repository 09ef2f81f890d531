"""Building the nodes and edges of each table."""
