"""Feature rows: lazy columns, and their way to the device."""
