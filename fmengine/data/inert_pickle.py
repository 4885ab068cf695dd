"""Reading the pickles that CIFAR and downsampled ImageNet ship in, with nothing imported or run.

Each global that such a file names is answered by a stand-in that only records its arguments. Any other is refused.
"""

import pickle
from typing import IO, Any

import numpy as np


class _Recorded:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_Recorded):
    def value(self) -> np.dtype:
        dtype = np.dtype(_text(self.state[1]) + _text(self.arguments[0]))
        if dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
        return dtype


class _Array(_Recorded):
    def value(self) -> np.ndarray:
        _, shape, dtype, fortran, data = self.state
        return np.frombuffer(data, dtype.value()).reshape(shape, order="F" if fortran else "C")


class _BufferArray(_Recorded):
    """An array under protocol 5."""

    def value(self) -> np.ndarray:
        data, dtype, shape, order = self.arguments
        return np.frombuffer(data, dtype.value()).reshape(shape, order=order)


class _Scalar(_Recorded):
    def value(self) -> np.ndarray:
        dtype, data = self.arguments
        return np.frombuffer(data, dtype.value())[0]


_NUMPY = {"_reconstruct": _Array, "ndarray": _Array, "dtype": _Dtype, "_frombuffer": _BufferArray, "scalar": _Scalar}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY:
            return type(name, (_NUMPY[name],), {})  # a throwaway, as a pickle can set attributes on what it gets
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes under protocol 2
            return lambda text, _: str.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no data set needs")


def load_arrays(stream: IO[bytes], keys: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Those of `keys` that the pickled dictionary has, as arrays."""
    try:
        content = {_text(key): value for key, value in _Unpickler(stream, encoding="bytes").load().items()}
        return {key: _array(content[key]) for key in keys if key in content}
    except (AttributeError, TypeError, IndexError, OverflowError, MemoryError) as error:
        raise pickle.UnpicklingError(f"it is not a dictionary of arrays ({error})") from None


def _array(value: Any) -> np.ndarray:
    if isinstance(value, list):
        return np.array([item.value() if isinstance(item, _Scalar) else int(item) for item in value])
    return value.value()


def _text(value: bytes | str) -> str:
    """Python 2's strings arrive as bytes."""
    return value.decode("latin-1") if isinstance(value, bytes) else value
