"""Measurements other than a workload's rate.

Each module has `measure(bench, races)`, which returns plain JSON, and `describe(data)`, which turns
that into Markdown under the heading `TITLE`. `races` holds the outcomes of the workloads that ran.
"""

from . import bucket_memory, busy_python, fill_limit, first_batch, memory, scaling, vector_width, writing

MEASUREMENTS = {
    "fill-limit": fill_limit,
    "busy-python": busy_python,
    "scaling": scaling,
    "vector-width": vector_width,
    "first-batch": first_batch,
    "memory": memory,
    "bucket-memory": bucket_memory,
    "writing": writing,
}
