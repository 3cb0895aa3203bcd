"""State dicts and their keys."""
