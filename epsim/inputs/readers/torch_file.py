"""Reads the tensors in a `torch.save` file, without torch and without running any code from the file."""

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
from epsim._util.input_files import stored_path
from epsim._util.text_files import MAX_FILE_BYTES

MAX_UNPACKED_BYTES = 8 * MAX_FILE_BYTES
_MAX_PICKLE_BYTES = 2**20
_DTYPE_BY_STORAGE = {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Float": "<f4", "Double": "<f8", "Half": "<f2"}
_FIX = "Load it with torch on the machine that wrote it, and save logical_count.tolist() as JSON."


def is_torch_file(path: Path) -> bool:
    """Returns whether the file is a zip archive with a `data.pkl`, which is what `torch.save` writes."""
    try:
        with zipfile.ZipFile(stored_path(path)) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except InputError:
        raise
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def read_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """Returns the tensors of a saved dictionary as arrays, by key, and drops its other values. Raises `InputError`."""
    with zipfile.ZipFile(stored_path(path)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"the unpacked file is larger than the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
        try:
            saved = _TensorUnpickler(archive).load()
        except InputError:
            raise
        except Exception as error:  # A damaged pickle may raise any exception.
            raise InputError(f"this PyTorch file is damaged ({error!s:.80}). {_FIX}") from None
    # Lists are dropped because their rows may be shared, so that as arrays they could be far larger than the file.
    entries = saved.items() if isinstance(saved, dict) else ()
    if not (tensors := {key: value for key, value in entries if isinstance(value, np.ndarray)}):
        raise InputError(f"this PyTorch file holds no dictionary of tensors. {_FIX}")
    return tensors


class _TensorUnpickler(pickle.Unpickler):
    """Builds plain tensors and nothing else. A pickle can call only what `find_class` returns."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            pickled = file.read(_MAX_PICKLE_BYTES)
        # The unpickler allocates a memo as long as the largest PUT index, so a tiny file could take gigabytes.
        for operation, index, _ in pickletools.genops(pickled):
            if operation.name.endswith("PUT") and (index or 0) > len(pickled):
                raise pickle.UnpicklingError("its memo is larger than the pickle")
        super().__init__(io.BytesIO(pickled))
        self._storages: dict[str, bytes] = {}
        self._archive, self._folder = archive, name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (dtype := _DTYPE_BY_STORAGE.get(name.removesuffix("Storage"))):
            return dtype
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _rebuild_tensor(storage, offset, shape, strides)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        raise InputError(f"this pickle calls {module:.40}.{name:.40}, and epsim reads only plain tensors. {_FIX}")

    def persistent_load(self, storage_id: Any) -> NDArray[Any]:
        """Returns a tensor's storage, which `torch.save` keeps in its own file in the archive."""
        _, dtype, key, *_ = storage_id
        if dtype not in _DTYPE_BY_STORAGE.values():
            raise InputError(f"this PyTorch file holds a tensor of an unknown type. {_FIX}")
        if (name := f"{self._folder}data/{key}") not in self._storages:
            self._storages[name] = self._archive.read(name)
        return np.frombuffer(self._storages[name], dtype)


def _rebuild_tensor(
    storage: NDArray[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> NDArray[Any]:
    if math.prod(shape) > storage.size:
        raise InputError(f"a tensor is larger than its storage. {_FIX}")
    item_bytes = storage.itemsize
    # Unlike `as_strided`, this constructor checks that the view stays inside its buffer.
    return np.ndarray(shape, storage.dtype, storage, offset * item_bytes, [stride * item_bytes for stride in strides])
