"""PyTorch's graphs of ATen ops, from `torch.compile` or `torch.export`.

`backend.py` and `exported.py` are the two ways in. Both open an `FxSource`, and `translate.py`
walks its nodes with the importers in `ops/`.
"""
