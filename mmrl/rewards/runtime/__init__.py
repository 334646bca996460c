"""Loads and calls reward functions: other trainers' signatures, async calls, time limits and worker processes."""
