"""Signals that a row is out of distribution, and their ranks among held-out rows. Tensors only."""
