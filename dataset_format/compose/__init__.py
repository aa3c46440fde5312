"""Sources that compose: joins, concatenations and subsets, as maps from an index to samples of other storages."""
