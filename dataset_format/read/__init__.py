"""The storages, which bring the samples that a batch needs into memory."""
