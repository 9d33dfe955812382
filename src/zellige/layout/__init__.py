"""Where the elements of a tile live: which thread and register, or which shared address."""
