"""What `write_dataset` can read: one small module for each kind of source."""
