"""What `capture` returns, and how that is shown and compared."""
