"""Parses a model file without reading its weights.

Protobuf copies every byte that it parses. So the file's wire format is walked first, and each large
tensor's payload is replaced by an external-data entry that points back into the file.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .package import TensorProto

# The location of external data that lies in the model's own file. No path has this character.
OWN_FILE = "\0"
# For each message, the numbers of the fields that may lead to a tensor.
_FIELDS: Mapping[str, Mapping[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_PAYLOAD, _PLACE = TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.EXTERNAL_DATA_FIELD_NUMBER
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_WORTH_LEAVING = 1024  # bytes


def skeleton_of(data: memoryview | bytes) -> bytes:
    """The model without its large payloads. Raises a ValueError if `data` is no whole message."""
    return _without_payloads(data, 0, len(data), "model")


def _without_payloads(data: memoryview | bytes, begin: int, end: int, message: str) -> bytes:
    if message == "tensor":
        return _tensor_without_payload(data, begin, end)
    parts, copied, fields = [], begin, _FIELDS[message]
    for number, field, start, stop in _fields_in(data, begin, end):
        if stop - start >= _WORTH_LEAVING and (inner := fields.get(number)):
            body = _without_payloads(data, start, stop, inner)
            parts += [
                data[copied:field],
                _varint(number << 3 | _DELIMITED),
                _varint(len(body)),
                body,
            ]
            copied = stop
    return b"".join([*parts, data[copied:end]])


def _tensor_without_payload(data: memoryview | bytes, begin: int, end: int) -> bytes:
    """A tensor that once was external may still say where, and states its `data_location`. So the
    reference replaces those entries and comes last, since a field's last value counts."""
    fields = list(_fields_in(data, begin, end))
    payloads = [(start, stop - start) for number, _, start, stop in fields if number == _PAYLOAD]
    if not payloads or payloads[-1][1] < _WORTH_LEAVING:
        return bytes(data[begin:end])
    kept = (data[at:stop] for number, at, _, stop in fields if number not in (_PAYLOAD, _PLACE))
    return b"".join([*kept, _reference(*payloads[-1])])


def _fields_in(data: memoryview | bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, where it begins, and where the bytes after its varints begin and end."""
    while at < end:
        field = at
        tag, at = _read_varint(data, at, end)
        length, kind = 0, tag & 7
        if kind == _VARINT:
            _, at = _read_varint(data, at, end)
        elif kind == _DELIMITED:
            length, at = _read_varint(data, at, end)
        elif kind in _FIXED_BYTES:
            length = _FIXED_BYTES[kind]
        else:
            raise ValueError(f"byte {field} starts no protobuf field")
        start, at = at, at + length
        if at > end:
            raise ValueError(f"the field at byte {field} lacks its last {at - end} bytes")
        yield tag >> 3, field, start, at


def _reference(offset: int, length: int) -> bytes:
    """Fields of a tensor. Protobuf merges them with those before."""
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in (("location", OWN_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())


def _read_varint(data: memoryview | bytes, at: int, end: int) -> tuple[int, int]:
    if at < end and (first := data[at]) < 0x80:
        return first, at + 1
    number = 0
    for position in range(at, min(at + 10, end)):
        byte = data[position]
        number |= (byte & 0x7F) << 7 * (position - at)
        if byte < 0x80:
            return number, position + 1
    raise ValueError(f"the number at byte {at} does not end")


def _varint(number: int) -> bytes:
    digits = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])
