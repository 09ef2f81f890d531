"""Samplers, and the blocks that they make."""
