"""The public functions, which `fusewright` itself exports."""
