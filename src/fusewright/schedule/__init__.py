"""What the schedulers of all targets share: the tiling solver and split reductions."""
