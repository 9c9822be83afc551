"""Models: fit one, update it, classify with it, and edit, evaluate or convert it."""
