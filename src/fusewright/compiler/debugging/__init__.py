"""Ways to find a fault of the compiler: dumps, checks against the interpreter, and reproducers."""
