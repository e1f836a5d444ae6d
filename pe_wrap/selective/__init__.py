"""Which rows to answer, and which to label."""
