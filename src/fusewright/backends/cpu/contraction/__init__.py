"""Emits a scheduled contraction."""
