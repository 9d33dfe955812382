"""`T.Pipelined` with real overlap: a TMA producer warp on Hopper, and cp.async elsewhere."""
