"""A recipe as a list of stages, run here or submitted to SLURM."""
