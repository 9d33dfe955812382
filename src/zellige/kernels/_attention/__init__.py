"""Attention over batches, packed sequences and paged caches: `programs`, `operators`, and `layers` on top."""
