"""From a trained model to Parquet files: `embed` and `predict`."""
