"""The tensors in a file from `torch.save`, read without torch and without running any of the file's code."""

import io
import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epsim._util.errors import InputError
from epsim._util.files import MAX_FILE_BYTES, expanded

MAX_UNPACKED_BYTES = 8 * MAX_FILE_BYTES
_MAX_PICKLE_BYTES = 2**20
_DTYPES = {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Float": "<f4", "Double": "<f8", "Half": "<f2"}
_MEND = "Load it where it was made, and save logical_count.tolist() as JSON."


def is_torch_file(path: Path) -> bool:
    try:
        with zipfile.ZipFile(expanded(path)) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """The tensors of a saved dictionary. Raises `InputError`."""
    with zipfile.ZipFile(expanded(path)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"larger than the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
        try:
            saved = _TensorsOnly(archive).load()
        except InputError:
            raise
        except Exception as error:  # a damaged pickle may raise anything
            raise InputError(f"a damaged PyTorch file ({error!s:.80}). {_MEND}") from None
    # A pickle's lists may share their rows, and so be far larger than the file.
    entries = saved.items() if isinstance(saved, dict) else ()
    if not (tensors := {key: value for key, value in entries if isinstance(value, np.ndarray)}):
        raise InputError(f"this PyTorch file holds no dictionary of tensors. {_MEND}")
    return tensors


class _TensorsOnly(pickle.Unpickler):
    """A pickle can call only what `find_class` hands it."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            pickled = file.read(_MAX_PICKLE_BYTES)
        # The unpickler allocates a table as long as the largest index that it is told to fill.
        for operation, index, _ in pickletools.genops(pickled):
            if operation.name.endswith("PUT") and (index or 0) > len(pickled):
                raise pickle.UnpicklingError("its memo is larger than itself")
        super().__init__(io.BytesIO(pickled))
        self._storages: dict[str, bytes] = {}
        self._archive, self._folder = archive, name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (dtype := _DTYPES.get(name.removesuffix("Storage"))):
            return dtype
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _tensor(storage, offset, shape, strides)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        raise InputError(f"this pickle calls {module:.40}.{name:.40}, and epsim reads only plain tensors. {_MEND}")

    def persistent_load(self, saved: Any) -> NDArray[Any]:
        _, dtype, key, *_ = saved
        if dtype not in _DTYPES.values():
            raise InputError(f"it holds a tensor of an unknown type. {_MEND}")
        if (name := f"{self._folder}data/{key}") not in self._storages:
            self._storages[name] = self._archive.read(name)
        return np.frombuffer(self._storages[name], dtype)


def _tensor(storage: NDArray[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[Any]:
    if math.prod(shape) > storage.size:
        raise InputError(f"a tensor is larger than its storage. {_MEND}")
    size = storage.itemsize
    # Unlike `as_strided`, this constructor checks that the view stays inside its buffer.
    return np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])
