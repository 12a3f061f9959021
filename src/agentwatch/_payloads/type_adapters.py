"""Converts each supported type to plain data. A type that has no adapter is opaque.

Types are matched by name, so that no library is imported, and through `type()`, which a mock cannot override.
"""

import sys
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from string.templatelib import Interpolation, Template
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from agentwatch._payloads.masking import MASK
from agentwatch._util.record_fields import get_declared_fields


class Buffer(NamedTuple):
    """A large block of memory, which is hashed separately and only if `size` is within the limits."""

    size: int
    read: Callable[[], Any]


class TypeAdapter(NamedTuple):
    """Describes how the values of one type are hashed and previewed.

    Attributes:
        label: The tag that is hashed with the data. It is empty if a value equals the result of `read`.
        read: Converts a value to simpler data.
        format: Returns the preview of a value, if the preview of its data is unsuitable.
        hidden_fields: For a record, the fields that its class excludes from `repr`.
        count_items: Returns the number of items that `read` would create, if that can be large.
    """

    label: str
    read: Callable[[Any], Any]
    format: Callable[[Any], str] | None = None
    hidden_fields: frozenset[str] | None = None
    count_items: Callable[[Any], int] | None = None


@lru_cache(maxsize=1024)
def get_type_adapter(cls: type) -> TypeAdapter | None:
    """Return the adapter for instances of `cls`, or None if they are opaque."""
    attributes: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        attributes.update(vars(base))
    names = [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]
    if "enum.Enum" in names and not issubclass(cls, str | int):
        return TypeAdapter(
            cls.__name__, attrgetter("_value_"), lambda member: f"{cls.__name__}.{member._name_}"
        )
    # By identity, since `string.Template` is another class of the same package and name.
    if cls is Template:
        return TypeAdapter("Template", attrgetter("strings", "interpolations"))
    if cls is Interpolation:
        return TypeAdapter("Interpolation", attrgetter("value", "expression", "conversion", "format_spec"))
    for name in names:
        if name in _ADAPTERS_BY_NAME:
            return _ADAPTERS_BY_NAME[name]
    if "builtins.BaseException" in names:
        return TypeAdapter(cls.__name__, attrgetter("args"))
    if "google.Message" in names:
        return TypeAdapter(
            cls.__name__, lambda value: {field.name: item for field, item in value.ListFields()}
        )
    return _build_record_adapter(cls, attributes)


def _build_record_adapter(cls: type, attributes: dict[str, Any]) -> TypeAdapter | None:
    name = cls.__name__
    if "__dataclass_fields__" not in attributes:
        if "__pydantic_extra__" in attributes:
            return _build_pydantic_adapter(
                name, attributes.get("__pydantic_fields__", attributes.get("model_fields"))
            )
        if "__fields_set__" in attributes and "__fields__" in attributes:  # Pydantic 1
            return _build_pydantic_adapter(
                name, {key: field.field_info for key, field in attributes["__fields__"].items()}
            )
    fields = get_declared_fields(cls)
    if fields is None:
        return None
    # The attribute hooks of `cls` must not run. If it has none, `getattr` is three times as fast.
    has_hooks = "__getattr__" in attributes or attributes["__getattribute__"] is not object.__getattribute__
    return _build_fields_adapter(name, fields, object.__getattribute__ if has_hooks else getattr)


def _build_fields_adapter(
    name: str, repr_flags: dict[str, Any], get_attribute: Callable[[Any, str], Any] = object.__getattribute__
) -> TypeAdapter:
    def read_fields(value: object) -> dict[str, Any]:
        values = {}
        for field in repr_flags:
            try:  # noqa: SIM105 (`suppress` would triple the cost)
                values[field] = get_attribute(value, field)
            except AttributeError:  # not set yet
                pass
        return values

    return TypeAdapter(
        name, read_fields, hidden_fields=frozenset(field for field in repr_flags if not repr_flags[field])
    )


def _build_pydantic_adapter(name: str, fields: Any) -> TypeAdapter:
    declared = frozenset(fields)

    def read_fields(model: Any) -> dict[str, Any]:
        values: dict[str, Any] = model.__dict__
        extra = getattr(model, "__pydantic_extra__", ())
        if extra != () and not declared.issuperset(values):  # a cached property stored its result
            values = {field: values[field] for field in fields if field in values}
        return values | extra if extra else values

    return TypeAdapter(
        name, read_fields, hidden_fields=frozenset(field for field in fields if not fields[field].repr)
    )


def _read_array(array: Any) -> Any:
    numpy = sys.modules["numpy"]
    array = numpy.asarray(array)
    if array.dtype.names:  # the padding between fields is not data
        content: Any = {name: array[name] for name in array.dtype.names}
    elif _has_pointers(array) or array.dtype.char in "gG":  # long doubles are padded too
        content = (array.astype(str) if array.dtype.char in "gG" else array).ravel().tolist()
    else:
        content = Buffer(array.nbytes, lambda: numpy.ascontiguousarray(array).reshape(-1).view("u1"))
    return [array.dtype.str if array.dtype.kind != "T" else "T", array.shape, content]


def _has_pointers(array: Any) -> bool:
    return bool(array.dtype.hasobject or array.dtype.kind == "T")


def _count_array_items(array: Any) -> int:
    return int(array.size) if _has_pointers(array) or array.dtype.char in "gG" else 0


def _format_array(array: Any) -> str:
    return f"array({_format_dtype(array.dtype)}, shape={array.shape})"


_format_dtype = lru_cache(maxsize=64)(str)  # `str(dtype)` takes longer than hashing 50 KB


def _read_column(column: Any) -> Any:
    dtype = column.dtype
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return column.to_numpy()
    # By default, pandas rounds integers in a column with missing values, and boxes zoned timestamps.
    return [str(dtype), column.to_numpy(f"datetime64[{dtype.unit}]" if hasattr(dtype, "tz") else object)]


def _format_table(table: Any) -> str:
    names = table.column_names if hasattr(type(table), "column_names") else table.columns
    return f"{type(table).__name__}({len(table)} rows: {', '.join(map(str, names[:20]))})"


def _format_column(column: Any) -> str:
    return f"{type(column).__name__}({len(column)} rows of {column.dtype})"


def _count_cells(table: Any) -> int:
    return int(table.shape[0] * table.shape[1])


def _normalize_decimal(number: Any) -> str:
    if not number.is_finite():
        return str(number)
    sign, digits, exponent = number.as_tuple()
    significant_digits = "".join(map(str, digits)).rstrip("0")
    return (
        f"{'-' * sign}{significant_digits}e{exponent + len(digits) - len(significant_digits)}"
        if significant_digits
        else "0"
    )


def _normalize_datetime(value: Any) -> str:
    if value.tzinfo is not None and value.utcoffset() is not None and 1 < value.year < 9999:
        value = value.astimezone(sys.modules["datetime"].UTC)
    return str(value.isoformat())


def _hash_secret(secret: Any) -> bytes:
    return xxh3_128_digest(str(secret.get_secret_value()).encode(errors="surrogatepass"))


def _read_numpy_scalar(number: Any) -> Any:
    item = number.item()
    return str(number) if type(item) is type(number) else item  # `item` returns a long double unchanged


def _build_sized_adapter(label: str, read: Callable[[Any], Any]) -> TypeAdapter:
    return TypeAdapter(label, read, count_items=len)


def _build_attributes_adapter(label: str, *names: str) -> TypeAdapter:
    return _build_fields_adapter(label, dict.fromkeys(names, True))


_ADAPTERS_BY_NAME: dict[str, TypeAdapter] = {
    # A subclass is read by the methods of the built-in, which run none of its code.
    "builtins.str": TypeAdapter("", str.__str__),
    "builtins.int": TypeAdapter("", int.__int__),
    "builtins.float": TypeAdapter("", float.__float__),
    "builtins.bytes": TypeAdapter("", bytes.__bytes__),
    "builtins.bytearray": TypeAdapter("", lambda value: bytes(memoryview(value))),
    "builtins.memoryview": TypeAdapter("", bytes),
    "builtins.dict": TypeAdapter("", lambda value: dict(dict.items(value)), count_items=dict.__len__),
    "builtins.frozendict": TypeAdapter(
        "", lambda value: dict(frozendict.items(value)), count_items=frozendict.__len__
    ),
    "builtins.list": TypeAdapter("", list.copy, count_items=list.__len__),
    "builtins.tuple": TypeAdapter("", lambda value: tuple(tuple.__iter__(value)), count_items=tuple.__len__),
    "builtins.set": TypeAdapter("", set, count_items=set.__len__),
    "builtins.frozenset": TypeAdapter("", set, count_items=frozenset.__len__),
    "builtins.complex": TypeAdapter("complex", complex.__repr__, complex.__repr__),
    "builtins.range": TypeAdapter("range", attrgetter("start", "stop", "step"), repr),
    "builtins.slice": TypeAdapter("slice", attrgetter("start", "stop", "step")),
    "builtins.ellipsis": TypeAdapter("ellipsis", repr, repr),
    "builtins.sentinel": TypeAdapter("sentinel", attrgetter("__name__"), attrgetter("__name__")),
    "builtins.dict_keys": _build_sized_adapter("", set),
    "builtins.dict_values": _build_sized_adapter("", list),
    "builtins.dict_items": _build_sized_adapter("items", dict),
    "collections.deque": TypeAdapter(
        "", lambda value: list(deque.__iter__(value)), count_items=deque.__len__
    ),
    **dict.fromkeys(
        ("builtins.mappingproxy", "builtins.FrameLocalsProxy", "collections.ChainMap", "os._Environ"),
        _build_sized_adapter("", dict),
    ),
    **dict.fromkeys(
        ("collections.UserDict", "collections.UserList", "collections.UserString"),
        TypeAdapter("", attrgetter("data")),
    ),
    "types.SimpleNamespace": TypeAdapter("namespace", vars, hidden_fields=frozenset()),
    "argparse.Namespace": TypeAdapter("Namespace", vars, hidden_fields=frozenset()),
    "subprocess.CompletedProcess": _build_attributes_adapter(
        "CompletedProcess", "args", "returncode", "stdout", "stderr"
    ),
    "array.array": TypeAdapter(
        "array.array",
        lambda array: [array.typecode, Buffer(len(array) * array.itemsize, array.tobytes)],
        lambda array: f"array({array.typecode}, {len(array)} items)",
    ),
    "datetime.datetime": TypeAdapter("datetime", _normalize_datetime, str),
    "datetime.date": TypeAdapter("date", str, str),
    "datetime.time": TypeAdapter("time", str, str),
    "datetime.timedelta": TypeAdapter("timedelta", str, str),
    "decimal.Decimal": TypeAdapter("Decimal", _normalize_decimal, str),
    "fractions.Fraction": TypeAdapter("Fraction", attrgetter("numerator", "denominator")),
    "pathlib.PurePath": TypeAdapter("path", lambda path: path.as_posix(), str),
    "uuid.UUID": TypeAdapter("UUID", str, str),
    "re.Pattern": TypeAdapter("Pattern", attrgetter("pattern", "flags")),
    "ipaddress._IPAddressBase": TypeAdapter("address", str, str),
    **dict.fromkeys(
        (
            "httpx.URL",
            "httpx2.URL",
            "yarl.URL",
            "pydantic._BaseUrl",
            "pydantic._BaseMultiHostUrl",
            "pydantic_core.Url",
        ),
        TypeAdapter("URL", str, str),
    ),
    **dict.fromkeys(
        ("pydantic._SecretBase", "pydantic.SecretStr", "pydantic.SecretBytes"),
        TypeAdapter("secret", _hash_secret, lambda _: MASK),
    ),
    **dict.fromkeys(
        ("google.RepeatedScalarContainer", "google.RepeatedCompositeContainer"),
        _build_sized_adapter("", list),
    ),
    **dict.fromkeys(
        ("google.ScalarMapContainer", "google.MessageMapContainer"), _build_sized_adapter("", dict)
    ),
    **dict.fromkeys(
        ("openai.NotGiven", "openai.Omit", "anthropic.NotGiven", "anthropic.Omit"),
        TypeAdapter("not given", bool, lambda value: f"<{type(value).__name__}>"),
    ),
    "numpy.ndarray": TypeAdapter("array", _read_array, _format_array, count_items=_count_array_items),
    "numpy.MaskedArray": TypeAdapter(
        "masked array", lambda array: [array.filled(), array.mask], _format_array
    ),
    **dict.fromkeys(
        ("numpy.datetime64", "numpy.timedelta64", "numpy.void"), TypeAdapter("array", _read_array, str)
    ),
    **dict.fromkeys(("numpy.number", "numpy.bool", "numpy.bool_"), TypeAdapter("", _read_numpy_scalar)),
    "pandas.DataFrame": TypeAdapter(
        "DataFrame",
        lambda frame: [frame.index, [[name, _read_column(column)] for name, column in frame.items()]],
        _format_table,
        count_items=len,
    ),
    "pandas.Series": TypeAdapter(
        "Series",
        lambda series: [series.name, series.index, _read_column(series)],
        _format_column,
        count_items=len,
    ),
    "pandas.Index": TypeAdapter(
        "Index", lambda index: [list(index.names), _read_column(index)], _format_column, count_items=len
    ),
    **dict.fromkeys(
        ("pandas.NAType", "pandas.NaTType", "pandas.Period", "pandas.Interval"),
        TypeAdapter("pandas", str, str),
    ),
    "polars.DataFrame": TypeAdapter("DataFrame", lambda frame: frame.get_columns(), _format_table),
    "polars.Series": TypeAdapter(
        "Series",
        lambda series: [series.name, str(series.dtype), series.to_list()],
        _format_column,
        count_items=len,
    ),
    "pyarrow.Table": TypeAdapter(
        "Table",
        lambda table: [str(table.schema), [column.to_pylist() for column in table.columns]],
        _format_table,
        count_items=_count_cells,
    ),
}
