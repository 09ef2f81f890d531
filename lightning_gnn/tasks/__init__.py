"""What a seed is."""
