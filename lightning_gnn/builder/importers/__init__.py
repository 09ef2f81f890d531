"""Importers, which turn datasets in other projects' formats into specs."""
