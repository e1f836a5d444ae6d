"""All that exists for the files, pickles and monitor states of earlier releases. It turns them into current data."""
