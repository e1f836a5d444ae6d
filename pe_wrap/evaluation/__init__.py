"""Measures an ensemble beside the plain ensemble and the single members."""
