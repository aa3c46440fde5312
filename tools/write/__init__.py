"""The parts of the command `write_dataset`. What it can read is in `tools/sources`."""
