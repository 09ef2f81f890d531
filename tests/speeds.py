"""Which tests start first, and which `make test-quick` leaves out. Each is part of a test's id."""

import pytest

# Longest first, so that no worker is left with one of these at the end.
LONGEST = (
    "test_every_kernel_compiles",
    "cli/test_launchers.py",
    "test_doctor",
    "distributed/test_failures.py",
    "distributed/test_endurance.py",
    "distributed/test_memory.py",
    "test_cooperative_ranks_route_through_the_kernels",
    "test_the_wheel_is_pure_and_whole",
)
SLOW = LONGEST
SLOW_FIXTURES = {"launch", "single", "real_data"}


def mark_and_order(items):
    def place(item):
        return next((i for i, name in enumerate(LONGEST) if name in item.nodeid), len(LONGEST))

    for item in items:
        if SLOW_FIXTURES & {*item.fixturenames} or any(name in item.nodeid for name in SLOW):
            item.add_marker(pytest.mark.slow)
    items.sort(key=place)
