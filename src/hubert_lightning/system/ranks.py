"""Which process of a job this is, before torch has been imported."""

import os


def launch_rank() -> int:
    return int(next((os.environ[name] for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID") if name in os.environ), 0))
