"""Turns results.json into something to read."""
