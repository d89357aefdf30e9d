"""Protobuf messages from short descriptions, and the checksum in TensorFlow's files of them."""

import types
from collections.abc import Mapping


def messages(described: Mapping[str, str]) -> types.SimpleNamespace:
    """A class for each message, whose fields are given as "name number type", with commas between.

    A * after the type makes a field repeated, and a ? puts it in the message's oneof, "value".
    Nothing is generated, so this suits any protobuf version, and the classes are in a pool of
    their own, so they cannot clash with TensorFlow's or XProf's.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="oarlock.proto", syntax="proto3")
    for name, fields in described.items():
        message = file.message_type.add(name=name)
        if "?" in fields:
            message.oneof_decl.add(name="value")
        for words in filter(None, fields.split(",")):
            field_name, number, marked = words.split()
            kind = marked.rstrip("*?")
            label = field.LABEL_REPEATED if marked.endswith("*") else field.LABEL_OPTIONAL
            added = message.field.add(name=field_name, number=int(number), label=label)
            if kind in described:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
            if marked.endswith("?"):
                added.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    classes = {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in described
    }
    return types.SimpleNamespace(**classes)


def masked(crc32c: int) -> int:
    """A CRC-32C as TensorFlow stores it: rotated and offset, so that data may hold checksums."""
    return ((crc32c >> 15 | crc32c << 17) + 0xA282EAD8) & 0xFFFFFFFF
