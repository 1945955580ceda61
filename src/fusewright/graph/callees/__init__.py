"""The kinds of work that a `Call` node can stand for."""
