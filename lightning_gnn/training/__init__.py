"""Ready LightningModules and their metrics."""
