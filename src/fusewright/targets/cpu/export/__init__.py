"""The files that stand for a kernel outside Python."""
