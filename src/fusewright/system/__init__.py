"""Files, processes, time and all else that depends on the operating system."""
