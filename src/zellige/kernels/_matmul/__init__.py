"""Matrix products: `gemm`, `fp8_gemm`, and the macro `multiply` for programs with other epilogues."""
