"""Loads and calls reward functions: other trainers' signatures, async calls, timeouts and worker processes."""
