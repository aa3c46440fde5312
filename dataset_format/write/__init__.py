"""Writing datasets: encoding samples on worker processes or a cluster, and laying them out as files."""
