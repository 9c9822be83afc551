"""What every layer needs of the host: errors, files, locks, signals and other processes."""
