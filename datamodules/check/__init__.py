"""The checks behind ``mmrl check``."""
