"""Ascend NPUs: schedules, HIVM MLIR, the vendor's passes and a simulator."""
