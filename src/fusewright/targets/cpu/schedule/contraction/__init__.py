"""Schedules sums of products: matrix products and convolutions, in any layout."""
