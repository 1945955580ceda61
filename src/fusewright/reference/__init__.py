"""The interpreter, error bounds and sample inputs that compiled code is checked against."""
