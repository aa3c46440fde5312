"""The threads that run compiled per-sample steps without the GIL, and the tables that they work from."""
