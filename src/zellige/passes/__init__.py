"""Target-neutral rewrites of tile IR, shared by the backends."""
