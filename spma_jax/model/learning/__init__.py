"""How one task is learned and scored. `fit`, `update` and the runner all come down to this."""
