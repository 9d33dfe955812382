"""The backend for Huawei's Ascend: tile IR as MLIR on whole tiles, which Huawei's compiler takes further."""
