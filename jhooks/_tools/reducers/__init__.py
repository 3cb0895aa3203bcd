"""The feature `reducers`."""
