"""The rules for NumPy's functions. Most are written in NumPy themselves, over a few graph ops."""

from . import creation, joins, numerical, ordering, products, reductions, shapes

__all__ = ["creation", "joins", "numerical", "ordering", "products", "reductions", "shapes"]
