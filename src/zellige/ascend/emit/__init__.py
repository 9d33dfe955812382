"""Prints a lowered kernel as one function in MLIR's standard dialects. Each file builds on the one before:
`text`, `expressions`, `regions`, `accesses`, `statements`."""
