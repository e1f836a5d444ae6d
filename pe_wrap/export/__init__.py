"""The models and all that follows them as one graph, which runs without pe_wrap."""
