"""A graph-kernel fusion compiler."""
