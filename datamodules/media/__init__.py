"""Finds, downloads and decodes images and videos."""
