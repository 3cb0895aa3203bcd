"""More kinds of hook, and what goes with every hook. Each folder is one feature."""
