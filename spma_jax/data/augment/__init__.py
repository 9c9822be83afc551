"""Jittable image transforms."""
