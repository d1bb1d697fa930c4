"""How much of the host's memory this process may use."""

import os
from contextlib import suppress
from pathlib import Path

OWN_GROUPS, GROUPS_FOLDER = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in versions 2 and 1 of cgroups


def host_bytes() -> int:
    """The machine's, or less in a SLURM job or a container, whose limit may be set on any group above its own."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in LIMIT_FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # a group with no limit has no file, or says `max`
                    limits.append(int((GROUPS_FOLDER / controller / group / LIMIT_FILES[controller]).read_text()))
    return min(limits)
