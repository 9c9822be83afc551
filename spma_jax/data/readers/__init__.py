"""Reads each kind of source: folders, archives, tables, NumPy files and TFDS."""
