"""MMEngine's runner, loop and hooks, mended for CPUs, few devices and long runs."""
