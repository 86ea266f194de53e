"""A batch whose tensors all lie in one.

A loader's worker shares each tensor through a file descriptor of its own, and a GPU takes each by a
copy of its own. A micro-batch has dozens.
"""

import io
import pickle
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lattice_attn import Layout

ALIGNMENT = 64


@dataclass(frozen=True)
class Parcel:
    structure: bytes  # a pickle of all but the tensors
    data: Tensor

    @classmethod
    def of(cls, value: object, backend: str) -> "Parcel":
        """The layouts in `value` travel with that backend's plan."""
        packer = _Packer(structure := io.BytesIO(), backend)
        packer.dump(value)
        data = torch.empty(packer.size, dtype=torch.uint8)
        for place, tensor in packer.tensors:
            _view(data, *place).copy_(tensor)
        return cls(structure.getvalue(), data)

    def pin_memory(self) -> "Parcel":
        return replace(self, data=self.data.pin_memory())

    def to(self, device: torch.device) -> "Parcel":
        return replace(self, data=self.data.to(device, non_blocking=True))

    def open(self) -> Any:
        """The value again. Its tensors are views of `data`."""
        return _Unpacker(self).load()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, backend: str) -> None:
        super().__init__(file)
        self._backend, self.size = backend, 0
        self.tensors: list[tuple[Any, Tensor]] = []

    def persistent_id(self, value: object) -> Any:
        if isinstance(value, Layout):
            value.plan_for(self._backend)
        if not isinstance(value, Tensor):
            return None
        place = self.size, value.nbytes, value.dtype, tuple(value.shape)
        self.tensors.append((place, value))
        self.size += -(-value.nbytes // ALIGNMENT) * ALIGNMENT
        return place


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.structure))
        self._data = parcel.data

    def persistent_load(self, place: Any) -> Tensor:
        return _view(self._data, *place)


def _view(
    data: Tensor, start: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> Tensor:
    return data[start : start + size].view(dtype).view(shape)
