"""Data: read on the host into arrays, then shifted and augmented on the device."""
