"""The methods, each a set of pure functions that the one loop calls."""
