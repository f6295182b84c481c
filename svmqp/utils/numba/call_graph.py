"""The call graph of the compiled functions, with the argument types of each call.

numba learns a function's argument types only when it meets a call, so by itself it compiles one function after another.
With this graph they can be compiled at once. `scripts/record_call_graph.py` writes its file.
"""

import json
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numba import types

from svmqp.utils.numba.simd import SIMD_BYTES, SIMDType

GRAPH_PATH = Path(__file__).with_suffix(".json")


class CompileUnit(NamedTuple):
    """One function with one set of argument types."""

    function_name: str
    """In the form "module:name"."""
    encoded_types: tuple[str, ...]
    is_entry: bool
    """Whether the unit is machine code for a call from Python. Otherwise it is IR, which callers link."""

    @classmethod
    def from_call(cls, function: Callable[..., Any], argument_types: Sequence[Any], is_entry: bool) -> CompileUnit:
        encoded_types = tuple(json.dumps(_encode_type(each)) for each in argument_types)
        return cls(_get_qualified_name(function), encoded_types, is_entry)

    @property
    def argument_types(self) -> tuple[Any, ...]:
        return tuple(_decode_type(json.loads(each)) for each in self.encoded_types)

    def compile(self) -> None:
        """Compile the unit in this process, or load it from the disk cache."""
        dispatcher = pkgutil.resolve_name(self.function_name)
        if self.is_entry:
            dispatcher.compile(self.argument_types)
        else:
            dispatcher.get_overload(self.argument_types)


type CallGraph = Mapping[CompileUnit, Sequence[CompileUnit]]
"""Each unit's callees. The units are in the order in which typical programs need them, with callees first."""


def load_call_graph(path: Path = GRAPH_PATH) -> CallGraph:
    content = json.loads(path.read_text(encoding="utf-8"))
    encoded_types = [json.dumps(each) for each in content["types"]]
    units: list[CompileUnit] = []
    graph = {}
    for function_name, type_indices, is_entry, callee_indices in content["units"]:
        units.append(CompileUnit(function_name, tuple(encoded_types[index] for index in type_indices), is_entry))
        graph[units[-1]] = [units[index] for index in callee_indices]
    return graph


def save_call_graph(graph: CallGraph, path: Path = GRAPH_PATH) -> None:
    """Write one line for each type and for each unit. Units refer to types and to callees by index."""
    encoded_types = sorted({each for unit in graph for each in unit.encoded_types})
    unit_indices = {unit: index for index, unit in enumerate(graph)}
    unit_lines = []
    for unit, callees in graph.items():
        type_indices = [encoded_types.index(each) for each in unit.encoded_types]
        callee_indices = [unit_indices[callee] for callee in callees]
        unit_lines.append(json.dumps([unit.function_name, type_indices, unit.is_entry, callee_indices]))
    lines = ['{"types": [', ",\n".join(encoded_types), '], "units": [', ",\n".join(unit_lines), "]}\n"]
    path.write_text("\n".join(lines), encoding="utf-8")


def _get_qualified_name(definition: Any) -> str:
    return f"{definition.__module__}:{definition.__qualname__}"


def _encode_type(value_type: Any) -> Any:
    """Return JSON data. A type that is not a scalar, an array, a tuple, a record or a vector is only named."""
    match value_type:
        case types.Array():
            return ["array", str(value_type.dtype), value_type.ndim, value_type.layout, not value_type.mutable]
        case types.BaseNamedTuple():
            tuple_class = value_type.instance_class  # type: ignore[attr-defined]
            return ["named tuple", _get_qualified_name(tuple_class), *_encode_members(value_type)]
        case types.BaseTuple():
            return ["tuple", *_encode_members(value_type)]
        case types.Record():
            fields = [[name, str(field.type), field.offset] for name, field in value_type.fields.items()]
            return ["record", value_type.size, value_type.aligned, *fields]
        case SIMDType():  # its width is stored as a fraction of `SIMD_BYTES`, which depends on the CPU
            return ["vector", str(value_type.dtype), SIMD_BYTES * 8 // (value_type.count * value_type.dtype.bitwidth)]
    return str(value_type)


def _encode_members(tuple_type: Any) -> list[Any]:
    return [_encode_type(member) for member in tuple_type]


def _decode_type(data: Any) -> Any:
    match data:
        case ["array", dtype, dimension_count, layout, is_readonly]:
            return types.Array(_decode_type(dtype), dimension_count, layout, readonly=is_readonly)
        case ["named tuple", class_name, *members]:
            return types.BaseTuple.from_types(list(map(_decode_type, members)), pkgutil.resolve_name(class_name))
        case ["tuple", *members]:
            return types.BaseTuple.from_types(list(map(_decode_type, members)))
        case ["record", size, is_aligned, *fields]:
            members = [(name, {"type": _decode_type(dtype), "offset": offset}) for name, dtype, offset in fields]
            return types.Record(members, size, is_aligned)
        case ["vector", dtype, divisor]:
            return SIMDType(_decode_type(dtype), SIMD_BYTES // divisor)
    return getattr(types, data)
