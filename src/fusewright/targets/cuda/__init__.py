"""NVIDIA GPUs: schedules, PTX, the launcher and a simulator."""
