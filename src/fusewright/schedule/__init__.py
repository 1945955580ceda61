"""Hardware models, and the solver that tiles a kernel for one."""
