"""Where a graph's arrays live during a run: on the device, pinned, mapped or on disk."""
