"""Entropy control."""
