"""Tiling spaces, the search for the fastest tiling, and the repository that keeps it."""
