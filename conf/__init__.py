"""Hydra config groups. A package, so that they are found inside the wheel."""
