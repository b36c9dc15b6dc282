"""Upstream MLIR: StableHLO and CHLO, and linalg, tensor, arith, math and scf on tensors."""
