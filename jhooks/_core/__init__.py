"""What a hook is, which hooks are live, and how they run. Nothing here imports Flax."""
