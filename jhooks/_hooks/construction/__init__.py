"""The feature `construction`."""
