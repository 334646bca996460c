"""Faster ways to run parts of a model. Each gives what the plain way gives, and can be switched off."""
