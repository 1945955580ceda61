"""The stages that all targets share, and a folder for each target."""
