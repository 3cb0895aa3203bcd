"""Sites that need no module library: points, parameters, optimizers and function calls."""
