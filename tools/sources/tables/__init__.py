"""Sources with columns: manifests, Parquet files and WebDataset shards."""
