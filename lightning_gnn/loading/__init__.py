"""Batches, and the pipeline that makes them."""
