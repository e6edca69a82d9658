"""From files to packed training batches."""
