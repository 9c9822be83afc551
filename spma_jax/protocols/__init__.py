"""The protocols: which tasks, in what order, measured how."""
