"""The commands `write_dataset` and `dump_dataset`."""
