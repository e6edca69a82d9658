"""Attention: the masks, the XLA reference, and one file for each kernel."""
