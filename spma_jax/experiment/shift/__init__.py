"""The shift protocol: a teacher learns old data, and students adapt it to new domains."""
