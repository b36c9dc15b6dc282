"""Notices any write that PyTorch makes to a weight, without reading the weight.

A tensor's version counter misses writes through `.data`. A storage that is marked as copy-on-write
misses none: whoever asks for a pointer to write through clears the mark. With no other owner,
neither marking nor clearing copies anything.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Sequence

import torch

_is_marked = torch._C._is_cow_tensor
_version = operator.attrgetter("_version")
# Several watches share a storage's one mark, so each marking gets a number.
_STAMPS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_NUMBERS = itertools.count()
_latest = [next(_NUMBERS)]
# What a storage has moved out of, since an array may still point there.
_FORMER: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def _stamp(tensor: torch.Tensor) -> int | None:
    """A number that changes with the contents. None where NumPy or another process may write."""
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.is_shared():
        return None
    if not (_is_marked(tensor) and storage in _STAMPS):
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # its allocator is not PyTorch's
            return None
        _latest[0] = _STAMPS[storage] = next(_NUMBERS)
    return _STAMPS[storage]


def _private_files() -> list[range]:
    """The addresses at which files are mapped such that no write reaches them."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        rows = (line.split() for line in maps)
        spans = (row[0].split(b"-") for row in rows if row[1].endswith(b"p") and row[4] != b"0")
        return [range(int(start, 16), int(end, 16)) for start, end in spans]
    return []


def adopt(tensors: Sequence[torch.Tensor]) -> None:
    """`from_pretrained` leaves weights in a mapping of their file, which cannot be marked. They
    move to PyTorch's own memory, with every tensor that shares their storage."""
    foreign = [x for x in tensors if not x.untyped_storage().resizable()]
    files = _private_files() if foreign and hasattr(torch.UntypedStorage, "_swap_data_ptr_") else []
    for tensor in foreign:
        storage, address = tensor.untyped_storage(), tensor.const_data_ptr()
        if any(address in span for span in files):
            storage._swap_data_ptr_(former := storage.clone())
            _FORMER[storage] = former


class Watch:
    """Over weights as they are now. Its `stamps` are None for those that cannot be watched."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.stamps = [*map(_stamp, tensors)]
        self._seen = _latest[0]
        # The versions are for a storage that was written, and then marked by someone else.
        self._is_counted = [not tensor.is_inference() for tensor in tensors]
        self._versions = self._versions_of(tensors)

    def _versions_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return [*map(_version, itertools.compress(tensors, self._is_counted))]

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these tensors, which lie at the same addresses, have the same contents."""
        if self._seen != (latest := _latest[0]) or not all(map(_is_marked, tensors)):
            if [*map(_stamp, tensors)] != self.stamps:
                return False
            self._seen = latest
        return self._versions_of(tensors) == self._versions
