"""The sources that `write_dataset` can read. `base.py` has their interface, and `detection.py` picks one."""
