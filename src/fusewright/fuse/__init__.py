"""The planner, which cuts a graph into kernels."""
