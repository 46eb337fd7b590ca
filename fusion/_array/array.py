"""The array type."""

import enum
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion._array.extending import METHOD
from fusion._array.storage import Storage
from fusion._array.trace import leave_region
from fusion._run.devices import Placement
from fusion.core.backend import DeviceInfo
from fusion.core.dtypes import DType, HostArray, Shape
from fusion.core.graph import Node
from fusion.core.layout import Layout, is_contiguous

HOST_DLPACK_DEVICE = (1, 0)
_FLAG_LETTERS = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "A": "aligned", "O": "owndata"}


class Role(enum.IntEnum):
    """What an `Array` is to the user. Under `jit` it stands in for NumPy's values."""

    SCALAR = 0
    NDARRAY = 1
    ARRAY = 2


class Flags:
    """The `flags` of an `Array`, by attribute or by key."""

    def __init__(self, array: "Array") -> None:
        layout = array._layout
        self._array = array
        self.c_contiguous = self.contiguous = is_contiguous(layout)
        self.f_contiguous = self.fortran = is_contiguous(layout.transposed(range(array.ndim)[::-1]))
        self.aligned = True

    def __getitem__(self, key: str) -> bool:
        return bool(getattr(self, _FLAG_LETTERS.get(key, key.lower())))

    @property
    def writeable(self) -> bool:
        return self._array._writeable

    @writeable.setter
    def writeable(self, value: bool) -> None:
        self._array.setflags(write=value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array.__getattr__("flags"), name)


class Array:
    """An array on a device. Operations on it are recorded, and run fused when a value is needed.

    Make one with `asarray` or `array`. It has the attributes, operators and methods of `numpy.ndarray`, NumPy's
    functions take it, and `numpy.array` copies its values to the host. `numpy.asarray` gives a read-only copy, since a
    write to it could not reach the device. An element or a reduction is an `Array` that `+=` does not change.
    """

    __slots__ = ("__weakref__", "_dtype", "_is_scalar", "_is_view", "_layout", "_role", "_storage", "_writeable")
    __module__ = "fusion"
    __array_priority__ = 0.0

    def __init__(
        self,
        storage: Storage,
        layout: Layout,
        role: Role,
        writeable: bool = True,
        scalar: bool = False,
        dtype: DType | None = None,
    ) -> None:
        if type(storage) is not Storage:
            raise TypeError("make an Array with fusion.asarray() or fusion.array()")
        self._storage = storage
        self._dtype = storage.node.dtype if dtype is None else dtype  # a view may have another than its memory
        self._layout = layout  # in elements of that dtype
        self._role = role
        self._writeable = writeable
        self._is_scalar = scalar or role is Role.SCALAR  # NumPy would have a scalar in its place
        self._is_view = False

    @property
    def _node(self) -> Node:
        """All of the memory that this is a view of, as it is now."""
        return self._storage.node

    @property
    def _placement(self) -> Placement:
        return self._storage.placement

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Array if self._role is Role.ARRAY else np.ndarray if self._role is Role.NDARRAY else self.dtype.type

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        if self._is_scalar:
            raise AttributeError("the shape of a scalar cannot be set")
        leave_region("the shape of an array is set")
        reshaped = self.reshape(shape)
        if reshaped._storage is not self._storage:
            raise AttributeError("Incompatible shape for in-place modification. Use `.reshape()` to make a copy.")
        self._layout = reshaped._layout

    def setflags(self, write: bool | None = None) -> None:
        """Make this array read-only, or writeable again."""
        if write is not None:
            leave_region("the flags of an array are changed")
            self._writeable = bool(write)

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self._layout.strides)

    @property
    def flags(self) -> Flags:
        return Flags(self)

    @property
    def device(self) -> str:
        """The name of the device, as in `devices()`."""
        return self._storage.placement.backend.info.name if self._role is Role.ARRAY else "cpu"

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST_DLPACK_DEVICE  # where the export is

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return (self[position] for position in range(self.shape[0]))

    def __buffer__(self, flags: int) -> memoryview:
        raise BufferError("an Array has no buffer: use numpy.array()")

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    def __repr__(self) -> str:
        values = np.array2string(np.asarray(self), separator=", ", prefix="Array(")
        return f"Array({values}, dtype={self.dtype}, device={self.device!r})"

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self)

    def __str__(self) -> str:
        return format(self)

    if TYPE_CHECKING:  # `_ops/methods.py` defines these

        def _view(self, layout: Layout, writeable: bool = True, dtype: DType | None = None) -> "Array": ...
        @staticmethod
        def _stacked(pieces: "list[Array]") -> "Array": ...
        def to_device(self, device: str | DeviceInfo, /, *, stream: None = None) -> "Array": ...
        def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...
        def to_pyopencl(self) -> Any: ...
        def resize(self, *shape: Any, refcheck: bool = True) -> None: ...
        def __dlpack__(
            self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
        ) -> Any: ...
        @property
        def T(self) -> Any: ...
        @property
        def mT(self) -> Any: ...
        @property
        def base(self) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray: ...
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any: ...
        def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any: ...

        flat: Any
        real: Any
        imag: Any
        __neg__ = __pos__ = __abs__ = __invert__ = __bool__ = __int__ = __float__ = __complex__ = METHOD
        __round__ = __trunc__ = __contains__ = item = tolist = METHOD
        __add__ = __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = __mul__ = __rmul__ = __imul__ = METHOD
        __truediv__ = __rtruediv__ = __itruediv__ = __floordiv__ = __rfloordiv__ = __ifloordiv__ = METHOD
        __mod__ = __rmod__ = __imod__ = __divmod__ = __rdivmod__ = __pow__ = __rpow__ = __ipow__ = METHOD
        __and__ = __rand__ = __iand__ = __or__ = __ror__ = __ior__ = __xor__ = __rxor__ = __ixor__ = METHOD
        __lshift__ = __rlshift__ = __ilshift__ = __rshift__ = __rrshift__ = __irshift__ = METHOD
        __matmul__ = __rmatmul__ = __imatmul__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = METHOD
        all = any = argmax = argmin = max = min = mean = std = var = prod = sum = dot = METHOD
        searchsorted = METHOD
        astype = copy = fill = clip = round = conj = conjugate = diagonal = trace = repeat = take = view = METHOD
        cumsum = cumprod = compress = nonzero = METHOD
        flatten = ravel = reshape = squeeze = swapaxes = transpose = METHOD
        argpartition = argsort = put = sort = METHOD
