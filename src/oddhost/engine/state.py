"""Typed declarations of component state.

A `State` subclass lists a component's fields. Its NumPy structured dtype is what compiled code reads and writes in
place, and its attributes are what mypy checks that code against. In Python, an instance is a view of one element of a
structured array, with the same attributes.

Times are seconds since the Unix epoch, or microseconds where the name ends in `_us`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from oddhost.core.arrays import IndexArray, StructuredArray

Value = TypeVar("Value")
Number = TypeVar("Number", bool, int, float)
Element = TypeVar("Element", bound=np.generic)
ComponentState = TypeVar("ComponentState", bound="State")
ElementState = TypeVar("ElementState", bound="State", covariant=True)

_SCALAR_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}


class Field(Generic[Value]):
    """One attribute of a `State`. Declare it with `declare_scalar`, `declare_table` or `declare_component`."""

    def __init__(
        self,
        dtype: np.dtype[Any],
        convert: Callable[[Any], Value],
        description: str,
        default: object = 0,
        key: str | None = None,
    ) -> None:
        self.dtype, self.convert, self.description, self.default, self._key = dtype, convert, description, default, key

    def __set_name__(self, owner: type["State"], name: str) -> None:
        self._owner, self.name = owner, name

    @property
    def key(self) -> str:
        """The field's name in stored state."""
        return self._key or self.name

    @overload
    def __get__(self, state: None, owner: type) -> Self: ...

    @overload
    def __get__(self, state: "State", owner: type) -> Value: ...

    def __get__(self, state: "State | None", owner: type) -> Self | Value:
        return self if state is None else self.convert(state.element[self.name])

    def __set__(self, state: "State", value: Value) -> None:
        state.element[self.name] = value

    def get_column(self, states: StructuredArray) -> NDArray[Any]:
        """Return a writable view of this field in every element of a host or metric array."""
        return states[self._owner.component_name][self.name]


class State:
    """Base class of state declarations: `class TrendState(State, name="trend")`.

    `name` is the component's attribute in the host or metric state. `key` is its name in stored state, and is needed
    only to keep the stored name when `name` changes.
    """

    __slots__ = ("element",)
    component_name: ClassVar[str]
    component_key: ClassVar[str]
    fields: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls, name: str = "", key: str | None = None) -> None:
        cls.component_name, cls.component_key = name, key or name
        cls.fields = {field.name: field for field in vars(cls).values() if isinstance(field, Field)}

    def __init__(self, element: Any) -> None:
        self.element = element

    def __getitem__(self, name: str) -> Any:
        """Return a component's state by name. Score components, which have no attribute here, use this."""
        return self.element[name]


class StateArray(Protocol[ElementState]):
    """A structured array as compiled code sees it."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> ElementState: ...


def declare_scalar(
    kind: type[Number], description: str, *, default: Number | None = None, key: str | None = None
) -> Field[Number]:
    """Declare a bool, int or float field.

    `default` (0 if omitted) is its value in new state, and in state that was stored before the field existed.
    `key` keeps the stored name when the attribute is renamed.
    """
    return Field(np.dtype(_SCALAR_DTYPES[kind]), kind, description, default or 0, key)


def declare_table(
    kind: type[Element], shape: int | tuple[int, ...], description: str, *, default: float = 0, key: str | None = None
) -> Field[NDArray[Element]]:
    """Declare an array field of fixed shape and numeric `kind`. `default` and `key` are as in `declare_scalar`."""
    return Field(np.dtype((kind, shape)), np.asarray, description, default, key)


def declare_component(state_type: type[ComponentState]) -> Field[ComponentState]:
    """Declare a component's state as part of the host or metric state. The attribute must have the component's name."""
    return Field(_build_dtype(state_type.fields), state_type, state_type.__doc__ or "")


def _build_dtype(fields: Mapping[str, Field[Any]]) -> np.dtype[np.void]:
    return np.dtype([(name, field.dtype) for name, field in fields.items()], align=True)


class StateLayout:
    """The structured array that holds several components' states side by side.

    Parameters
    ----------
    owner : State subclass
        A state whose fields are components.
    extra_types : iterable of State subclass or None
        The states of further components.

    Attributes
    ----------
    dtype : numpy.dtype
        A nested dtype, by component name and field name.
    stored_dtype : numpy.dtype
        The same memory as a flat dtype, by stored key: `component.field`.
    """

    def __init__(self, owner: type[State], extra_types: Iterable[type[State] | None] = ()) -> None:
        state_types = [cast(type[State], field.convert) for field in owner.fields.values()]
        state_types += filter(None, extra_types)
        self.state_types = state_types
        self.dtype = np.dtype([(kind.component_name, _build_dtype(kind.fields)) for kind in state_types], align=True)
        keys, formats, offsets = zip(*self._list_stored_fields(), strict=True)
        description: Any = {"names": keys, "formats": formats, "offsets": offsets, "itemsize": self.dtype.itemsize}
        self.stored_dtype: np.dtype[np.void] = np.dtype(description)
        defaults = np.zeros(1, self.dtype)
        for state_type in state_types:
            for field in state_type.fields.values():
                field.get_column(defaults)[:] = field.default
        self._default_bytes = defaults.view(np.uint8)

    def _list_stored_fields(self) -> Iterator[tuple[str, np.dtype[Any], int]]:
        for state_type in self.state_types:
            component_dtype, component_offset = _get_field_info(self.dtype, state_type.component_name)
            for name, field in state_type.fields.items():
                offset = component_offset + _get_field_info(component_dtype, name)[1]
                yield f"{state_type.component_key}.{field.key}", field.dtype, offset

    def create_array(self, length: int) -> StructuredArray:
        """Return `length` elements in which every field has its default."""
        return np.tile(self._default_bytes, length).view(self.dtype)

    def select_and_extend(self, array: StructuredArray, indices: IndexArray, new_count: int) -> StructuredArray:
        """Return a copy of the elements at `indices`, followed by `new_count` elements with defaults."""
        # As bytes, because NumPy copies structured elements field by field.
        result = np.empty((len(indices) + new_count, self.dtype.itemsize), np.uint8)
        source = array.view(np.uint8).reshape(len(array), self.dtype.itemsize)
        source.take(indices, axis=0, out=result[: len(indices)], mode="clip")  # "clip" avoids a temporary copy
        result[len(indices) :] = self._default_bytes
        return result.reshape(-1).view(self.dtype)


def _get_field_info(dtype: np.dtype[np.void], name: str) -> tuple[np.dtype[Any], int]:
    assert dtype.fields is not None
    return dtype.fields[name][:2]
