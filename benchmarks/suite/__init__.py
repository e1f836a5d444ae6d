"""The quality suite: pe_wrap's defaults beside its peers, on images, text, sound and tables."""
