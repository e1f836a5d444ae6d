"""The stored forms of an ensemble: files, state dicts, pickles and exported graphs."""
