"""Mixture weights from a matrix of losses: EM and agnostic Bayes."""
