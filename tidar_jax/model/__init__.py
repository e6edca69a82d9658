"""The transformer and its drafter, as pure Flax modules."""
