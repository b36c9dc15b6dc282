"""A block's tile has no use for runs, so no pass makes this kernel for a GPU. Text may hold one."""

from tensmith.recipes.general.gpu import RECIPE

__all__ = ["RECIPE"]
