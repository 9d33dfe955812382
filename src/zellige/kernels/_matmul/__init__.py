"""Matrix products: `gemm` and `fp8_gemm`."""
