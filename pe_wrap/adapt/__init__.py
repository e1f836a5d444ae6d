"""Adapting to the rows now in use: the heads from labelled rows, or the class priors without labels."""
