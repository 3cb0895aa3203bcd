"""Makes a site of each call that a module makes of a function, as `at="attn:softmax"` selects."""
