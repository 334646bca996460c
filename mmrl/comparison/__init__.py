"""``mmrl compare``. It reads run folders alone, and imports neither torch nor anything that a config names."""
