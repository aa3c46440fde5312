"""One module for each loader, imported only in that loader's process. A module defines:

- `settings(workload)`: the variants worth trying, the fastest first. It may raise `UnsupportedError`.
- `build(job)`: the loader, as a function that runs one epoch.
- `file_name(workload)` and `write(job, target)`, if the loader reads a format of its own.
"""
