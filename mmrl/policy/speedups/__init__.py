"""Optimisations and patches. Each matches the plain implementation, and can be switched off."""
