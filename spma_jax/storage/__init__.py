"""What is kept on disk: workdirs, checkpoints, logs and model files, in every format."""
