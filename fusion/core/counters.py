"""Process-wide counts of compiler and kernel activity."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """Back ends count their own compiles and cache loads; launches are counted by whoever runs a plan."""

    compiles: int = 0
    cache_loads: int = 0
    launches: int = 0


counters = Counters()
