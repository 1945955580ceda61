"""Loads, caches and calls generated code."""
