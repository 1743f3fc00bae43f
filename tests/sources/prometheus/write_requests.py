"""Remote write messages, encoded and decoded by the protobuf library."""

import struct

import cramjam
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

STALE_MARKER = struct.unpack("<d", struct.pack("<Q", 0x7FF0000000000002))[0]
HEADERS = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}


def _build_write_request_class():
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="remote.proto", syntax="proto3")
    messages = {
        "Label": {"name": field.TYPE_BYTES, "value": field.TYPE_BYTES},
        "Sample": {"value": field.TYPE_DOUBLE, "timestamp": field.TYPE_INT64},
        "TimeSeries": {"labels": "Label", "samples": "Sample"},
        "WriteRequest": {"timeseries": "TimeSeries"},
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (key, field_type) in enumerate(fields.items(), 1):
            type_options = (
                {"type_name": field_type, "label": field.LABEL_REPEATED}
                if isinstance(field_type, str)
                else {"type": field_type}
            )
            message.field.add(name=key, number=number, **type_options)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("WriteRequest"))


WriteRequest = _build_write_request_class()


def encode_write_request(samples):
    """Serialize a WriteRequest. Each sample is a tuple of labels, time in seconds and value."""
    request = WriteRequest()
    for labels, seconds, value in samples:
        pairs = [{"name": name.encode(), "value": text.encode()} for name, text in sorted(labels.items())]
        request.timeseries.add(labels=pairs, samples=[{"value": value, "timestamp": round(seconds * 1000)}])
    return request.SerializeToString()


def encode_request_body(samples):
    """Serialize a WriteRequest and compress it with Snappy."""
    return bytes(cramjam.snappy.compress_raw(encode_write_request(samples)))
