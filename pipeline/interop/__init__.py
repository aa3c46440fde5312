"""Types, arrays, devices and random numbers between NumPy and torch."""
