"""Running the stages as SLURM jobs."""
