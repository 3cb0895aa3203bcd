"""What a hook is, and which hooks are live."""
