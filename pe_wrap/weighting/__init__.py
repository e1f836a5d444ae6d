"""Mixture weights from the members' losses on held-out rows: EM and agnostic Bayes."""
