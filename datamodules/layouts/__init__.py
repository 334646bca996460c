"""From a record, in any trainer's layout, to a ``Sample``."""
