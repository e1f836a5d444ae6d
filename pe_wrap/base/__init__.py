"""What every layer uses: checks, types, containers, rows, files, randomness and progress."""
