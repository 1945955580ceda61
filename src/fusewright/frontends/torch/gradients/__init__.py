"""Training: what the forward pass saves, how the backward pass runs, and how both join autograd."""
