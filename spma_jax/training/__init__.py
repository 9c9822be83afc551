"""The one training loop, and what it gives every method: devices, checkpoints and logs."""
