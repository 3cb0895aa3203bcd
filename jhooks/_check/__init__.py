"""`python -m jhooks`, which tries each feature on the installed JAX and Flax."""
