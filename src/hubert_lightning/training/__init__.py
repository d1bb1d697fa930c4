"""The trainer: checkpoints, interruption, throughput and logging."""
