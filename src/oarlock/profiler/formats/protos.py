"""The protobuf messages in XLA's profiles, with only the fields that Oarlock reads.

`messages` has a class for each. A field is described as "name number type", where a * makes it
repeated and a ? puts it in the message's oneof. A map is declared as the repeated entry that it is
on the wire, and an enum as an integer. Text is declared as `bytes` and decoded with `text`, because
one invalid character in a `string` would fail the whole parse.
"""

from oarlock._base import protos

#: An XSpace has a plane for each device or host, a plane has a line for each thread or stream, and
#: a line has events.
_XPLANE = {
    "XSpace": "planes 1 XPlane*, errors 2 bytes*, hostnames 4 bytes*",
    "XPlane": """id 1 int64, name 2 bytes, lines 3 XLine*, event_metadata 4 EventEntry*,
        stat_metadata 5 StatEntry*, stats 6 XStat*""",
    "EventEntry": "key 1 int64, value 2 XEventMetadata",
    "StatEntry": "key 1 int64, value 2 XStatMetadata",
    # The events stay serialized, so that they can be decoded in batches.
    "XLine": """id 1 int64, name 2 bytes, timestamp_ns 3 int64, events 4 bytes*,
        display_name 11 bytes""",
    "XEvent": "metadata_id 1 int64, offset_ps 2 int64, duration_ps 3 int64, stats 4 XStat*",
    "XStat": """metadata_id 1 int64, double_value 2 double?, uint64_value 3 uint64?,
        int64_value 4 int64?, str_value 5 bytes?, bytes_value 6 bytes?, ref_value 7 uint64?""",
    "XEventMetadata": "id 1 int64, name 2 bytes, display_name 4 bytes, stats 5 XStat*",
    "XStatMetadata": "id 1 int64, name 2 bytes",
}
#: These are not XLA's. They are XEvent, XEvent without its stats, and XStat, with every field
#: repeated, so that each decodes many messages at once.
_BATCHES = {
    "XEvents": "metadata_id 1 int64*, offset_ps 2 int64*, duration_ps 3 int64*, stats 4 bytes*",
    "XTimes": "metadata_id 1 int64*, offset_ps 2 int64*, duration_ps 3 int64*",
    "XStats": "metadata_id 1 int64*, uint64_value 3 int64*, int64_value 4 int64*",
}
#: A compiled program, which a profile holds as a stat.
_HLO = {
    "HloProto": "module 1 HloModule",
    "HloModule": """name 1 bytes, computations 3 HloComputation*, entry_computation_id 6 int64,
        input_output_alias 8 Aliases, stack_frame_index 17 StackFrameIndex,
        buffer_donor 18 Donors""",
    "Aliases": "entries 1 Alias*",
    "Alias": "parameter_number 2 int64",
    "Donors": "entries 1 Donor*",
    "Donor": "parameter_number 1 int64",
    "HloComputation": "name 1 bytes, instructions 2 HloInstruction*, id 5 int64, root_id 6 int64",
    "HloInstruction": """name 1 bytes, opcode 2 bytes, shape 3 Shape, metadata 7 OpMetadata,
        parameter_number 9 int64, dimensions 14 int64*, window 15 Window,
        convolution_dimension_numbers 16 ConvolutionDimensions, custom_call_target 28 bytes,
        dot_dimension_numbers 30 DotDimensions, id 35 int64, operand_ids 36 int64*,
        called_computation_ids 38 int64*, backend_config 43 bytes""",
    # Layouts are only compared, so they stay serialized.
    "Shape": "element_type 2 int32, dimensions 3 int64*, tuple_shapes 4 Shape*, layout 5 bytes",
    "Window": "dimensions 1 WindowDimension*",
    "WindowDimension": "size 1 int64, base_dilation 6 int64",
    "ConvolutionDimensions": "kernel_output_feature_dimension 4 int64",
    "DotDimensions": "lhs_contracting_dimensions 1 int64*",
    "OpMetadata": """op_name 2 bytes, source_file 3 bytes, source_line 4 int32,
        stack_frame_id 15 int32""",
    "StackFrameIndex": """file_names 1 bytes*, file_locations 3 FileLocation*,
        stack_frames 4 StackFrame*""",
    "FileLocation": "file_name_id 1 int32, line 3 int32",
    "StackFrame": "file_location_id 1 int32, parent_frame_id 2 int32",
}
messages = protos.messages(_XPLANE | _BATCHES | _HLO)


def text(value: bytes) -> str:
    """Decodes a field that holds text, and replaces any invalid characters."""
    return value.decode(errors="replace")
