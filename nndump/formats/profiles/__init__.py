"""One module a profiler's output."""
