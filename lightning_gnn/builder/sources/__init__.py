"""Recognising what the user gave as a source, and finding its files."""
