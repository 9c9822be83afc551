"""Flax linen networks. A backbone maps inputs to features; a classifier adds the heads."""
