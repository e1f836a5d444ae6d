"""A state in a file, a state dict or a pickle. docs/file-format.md is the reference."""
