"""What the other packages need of the machine: files, processes, devices, signals and Slurm's commands."""
