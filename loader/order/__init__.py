"""Which samples each rank gets at each step of an epoch, and how far a run has come."""
