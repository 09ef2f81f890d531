"""Datasets in other projects' layouts, each turned into a spec."""
