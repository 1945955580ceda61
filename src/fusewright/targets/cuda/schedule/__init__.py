"""Maps kernels onto a GPU's blocks and threads."""
