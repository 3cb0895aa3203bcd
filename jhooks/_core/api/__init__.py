"""The public functions for module hooks and tensor hooks: signatures, checks and docstrings."""
