"""The places where hooks apply, and which of them are in progress."""
