"""The typed graph, its schema and its stored form."""
