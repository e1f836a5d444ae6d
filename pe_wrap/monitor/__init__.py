"""Watches a stream for drift, against what was counted of the held-out rows."""
