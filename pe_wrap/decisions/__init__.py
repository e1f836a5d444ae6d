"""What to do with the scores: abstain, watch a stream, pick rows to label."""
