"""Rewrites loops and branches before they are planned: into array operators where it can."""
