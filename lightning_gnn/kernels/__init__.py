"""Arrays in, arrays out. Nothing here knows of graphs, batches or Lightning."""
