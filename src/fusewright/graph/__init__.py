"""The typed, immutable graph that every front end builds, and its index algebra."""
