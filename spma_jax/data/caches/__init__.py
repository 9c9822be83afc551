"""Keeps decoded images and computed features on disk."""
