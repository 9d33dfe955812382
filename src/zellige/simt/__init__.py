"""Tile IR to thread IR, for any processor that runs threads in warps."""
