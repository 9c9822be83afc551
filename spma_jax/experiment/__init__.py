"""The runner: from a config to a workdir of results, and its report."""
