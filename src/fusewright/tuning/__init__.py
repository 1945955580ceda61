"""Tiling spaces, and the search for the fastest tiling."""
