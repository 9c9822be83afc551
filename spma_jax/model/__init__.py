"""Model files: export one from a workdir, predict with it, and update it with new data."""
