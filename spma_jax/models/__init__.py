"""Flax linen networks. A backbone maps inputs to rows; a classifier adds the heads."""
