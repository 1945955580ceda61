"""Operators as short functions over the graph's primitives, shared by all front ends."""
