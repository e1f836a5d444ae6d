"""What an ensemble has been told and has learnt, as data alone."""
