"""All that the kernel knows of a module library, such as Linen or NNX."""
