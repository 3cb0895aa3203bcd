"""The feature `state_dict`."""
