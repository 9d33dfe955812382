"""Attention over batches, packed sequences and paged caches: `operators`, and `layers` on top."""
