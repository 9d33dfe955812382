"""`T.gemm` on tensor cores, or on plain multiply-adds where they cannot serve."""
