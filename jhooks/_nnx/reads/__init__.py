"""Finds the reads of NNX's parameters, so that parametrizations can run on them."""
