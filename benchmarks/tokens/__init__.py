"""`TokenRows` beside LitData and Mosaic Streaming. Run it as `python -m benchmarks.tokens`."""
