"""Runs CUDA kernels: on a device through the driver, or on this processor in a simulator."""
