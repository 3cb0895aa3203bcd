"""What stands above several features, and a path that old pickles name."""
