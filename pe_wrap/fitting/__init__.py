"""The passes over data: the one that fits the posteriors, and the one that keeps a sample of held-out rows."""
