"""Whatever users call data, turned into the arguments of a model and its targets."""
