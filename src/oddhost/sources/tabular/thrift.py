"""Decode Thrift's compact protocol, in which Parquet stores its footer and page headers."""

from mmap import mmap
from typing import Any

ThriftStruct = dict[int, Any]
"""Values by field id. Integers, lists and structs are decoded, and values of other types are None."""

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT, _UUID = range(1, 14)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8, _UUID: 16}


def decode_struct(data: bytes | mmap, offset: int) -> tuple[ThriftStruct, int]:
    """Return the struct at `offset` and the offset after it.

    Invalid data raises IndexError, ValueError or RecursionError. Nothing is allocated for a length that it declares.
    """
    fields: ThriftStruct = {}
    field_id = 0
    while header := data[offset]:
        offset += 1
        value_type = header & 15
        if header > 15:
            field_id += header >> 4
        else:
            field_id, offset = _decode_value(data, offset, _I16)
        if value_type > _FALSE:  # A boolean field has its value in the header.
            fields[field_id], offset = _decode_value(data, offset, value_type)
    return fields, offset + 1


def _decode_value(data: bytes | mmap, offset: int, value_type: int) -> tuple[Any, int]:
    if _I16 <= value_type <= _I64:
        zigzag, offset = _decode_varint(data, offset)
        return (zigzag >> 1) ^ -(zigzag & 1), offset
    if value_type == _BINARY:
        length, offset = _decode_varint(data, offset)
        return None, offset + length
    if value_type == _STRUCT:
        return decode_struct(data, offset)
    if value_type in (_LIST, _SET):
        length, item_type = divmod(data[offset], 16)
        length, offset = _decode_varint(data, offset + 1) if length == 15 else (length, offset + 1)
        if length > len(data) - offset:
            raise ValueError(f"a list of {length:,} items is longer than the data")
        items = []
        for _ in range(length):
            item, offset = _decode_value(data, offset, item_type)
            items.append(item)
        return items, offset
    if value_type not in _FIXED_SIZES:
        raise ValueError(f"Thrift type {value_type} is not used in Parquet")
    return None, offset + _FIXED_SIZES[value_type]


def _decode_varint(data: bytes | mmap, offset: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[offset]) > 127:
        value |= (byte & 127) << shift
        offset += 1
        shift += 7
        if shift > 63:
            raise ValueError("an integer has more than 64 bits")
    return value | byte << shift, offset + 1
