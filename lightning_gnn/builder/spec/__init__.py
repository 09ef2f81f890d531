"""The YAML description of a dataset: its fields, checking one, and drafting one."""
