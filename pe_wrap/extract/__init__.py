"""Batches in, features out: finds each model's head and checks that it explains the output."""
