"""One decode step that takes its layout as data, and the loop around it."""
