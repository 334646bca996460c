"""Logs, monitors, checkpoints and the report of a run folder."""
