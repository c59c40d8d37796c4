"""Carries a function and what it uses to the ranks, and their results back."""

import inspect
import io
import linecache
import marshal
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

MAX_BYTES = 2 * 10**9

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)
_registry_lock = threading.RLock()  # cloudpickle's list of modules to copy is global


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise OverflowError(f"it is larger than {MAX_BYTES / 10**9:g} GB, the limit; use a file instead")
        return super().write(data)


class _WorkPickler(cloudpickle.Pickler):
    """Copies the code that a rank could not import, and lists the classes among it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []
        self.copied_modules: list[ModuleType] = []
        self._seen = set(cloudpickle.list_registry_pickle_by_value())

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle 3.1.3 drops the file name, and with it the source
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # as torch.backends.cudnn is
            return import_module, (value.__name__,)
        if _is_inherited_class_method(value):  # as `Gather.apply` is. A copy would take torch's globals along
            return getattr, (value.__self__, value.__name__)
        if isinstance(value, type | FunctionType | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name not in self._seen:
                self._seen.add(name)
                module = sys.modules.get(name)
                if module and module.__name__ == name and _only_here(module):
                    cloudpickle.register_pickle_by_value(module)
                    self.copied_modules.append(module)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
        return reduced


def _is_inherited_class_method(value: object) -> bool:
    if not (isinstance(value, MethodType) and isinstance(owner := value.__self__, type)):
        return False
    return value.__name__ not in vars(owner) and getattr(owner, value.__name__, None) == value


def _only_here(module: ModuleType) -> bool:
    """Whether a module was loaded from a path or by a test runner, so that `import` would not do."""
    file = getattr(module, "__file__", None)
    if not file or not file.endswith(".py") or file.startswith(_LIBRARIES) or "-packages" in file:
        return False
    if not isinstance(getattr(module, "__loader__", None), SourceFileLoader):
        return True
    top, _, rest = module.__name__.partition(".")
    spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    return spec is None or (not rest and spec.origin != file)


def _dump(value: object) -> tuple[bytes, list[type]]:
    file = _Bounded()
    with _registry_lock:
        pickler = _WorkPickler(file)
        try:
            pickler.dump(value)
            pickler.dump(list(pickler.classes))
        finally:
            for module in pickler.copied_modules:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue(), pickler.classes


def pack(function: Callable[..., Any], args: Sequence[Any]) -> tuple[bytes, list[type]]:
    """The bytes for `unpack`, and the classes that were copied into them."""
    try:
        return _dump((function, args))
    except Exception as error:
        culprit = next((name for name, part in _parts(function, args) if not _packs(part)), "The function")
        raise TypeError(
            f"{culprit} cannot be sent to the ranks: {error}. "
            "Each rank is a new process and gets a pickled copy, so make such an object inside the function."
        ) from None


def _parts(function: Callable[..., Any], args: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    yield from ((f"Argument {number}", arg) for number, arg in enumerate(args, 1))
    if isinstance(function, FunctionType):
        used = inspect.getclosurevars(function)
        for name, value in {**used.globals, **used.nonlocals}.items():
            yield f"`{name}`, which {function.__name__} uses,", value


def _packs(value: object) -> bool:
    try:
        _dump(value)
    except Exception:
        return False
    return True


def unpack(data: bytes) -> tuple[Callable[..., Any], Sequence[Any], list[type]]:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    function, args = unpickler.load()
    return function, args, unpickler.load()


def _callers_class(index: int) -> type:
    """Stands in a result for a class that came with the function."""
    raise pickle.UnpicklingError("Only unpack_result knows the caller's classes.")


def pack_result(result: object, classes: list[type]) -> bytes:
    # Sent back whole, a cell's class would have its methods replaced by copies with frozen globals.
    indexes = {id(shipped): index for index, shipped in enumerate(classes)}

    class ResultPickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if id(value) in indexes:
                return _callers_class, (indexes[id(value)],)
            return super().reducer_override(value)

    file = _Bounded()
    try:
        ResultPickler(file).dump(result)
    except Exception as error:
        raise TypeError(f"The function's result cannot be sent back from its rank: {error}.") from None
    return file.getvalue()


def unpack_result(data: bytes, classes: list[type]) -> Any:
    class ResultUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return classes.__getitem__ if found is _callers_class else found

    return ResultUnpickler(io.BytesIO(data)).load()


def cell_sources() -> dict[str, Any]:
    """The entries of linecache that have no file behind them."""
    return {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
