"""Passes over data. Those that learn are functions from one state to the next."""
