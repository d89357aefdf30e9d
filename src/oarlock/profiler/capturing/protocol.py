"""The two gRPC services that XProf and TensorBoard speak, with the fields that Oarlock uses.

`messages` has a class for each message. A field is described as "name number type", where a * makes
it repeated.
"""

from typing import NamedTuple

from google.protobuf.message import Message

from oarlock._base import protos

#: The service that a job offers, and the one that serves a folder of captures.
PROFILER_SERVICE = "tensorflow.ProfilerService"
ANALYSIS_SERVICE = "tensorflow.ProfileAnalysis"

#: The methods for continuous profiling.
START_METHOD = "StartContinuousProfiling"
STOP_METHOD = "StopContinuousProfiling"
SNAPSHOT_METHOD = "GetSnapshot"

#: The name of a profile among a reply's `tool_data`.
LATEST_PROFILE = "xplane.pb"
#: The name of the profile before it, which only Oarlock's snapshots have.
EARLIER_PROFILE = "earlier_xplane"

DEFAULT_DURATION_S = 2.0
MAX_DURATION_S = 60

_PROFILER_MESSAGES = {
    "ProfileOptions": """include_dataset_ops 1 bool, host_tracer_level 2 uint32,
        device_tracer_level 3 uint32, python_tracer_level 4 uint32, version 5 uint32,
        enable_hlo_proto 7 bool, start_timestamp_ns 8 uint64, duration_ms 9 uint64""",
    "ProfileRequest": """duration_ms 1 uint64, max_events 2 uint64, tools 3 string*,
        opts 4 ProfileOptions, repository_root 5 string, session_id 6 string, host_name 7 string,
        emit_xspace 9 bool""",
    "ToolData": "name 1 string, data 2 bytes",
    "ProfileResponse": "tool_data 6 ToolData*, empty_trace 7 bool, xspace 8 bytes",
    "TerminateRequest": "session_id 1 string",
    "TerminateResponse": "",
    "Empty": "",
    "MonitorRequest": "duration_ms 1 uint64, monitoring_level 2 int32, timestamp 3 bool",
    "MonitorResult": """response_type 1 int32, device_idle_time_percent 2 double,
        matrix_unit_utilization_percent 3 double, step_time_ms_avg 4 double,
        step_time_ms_min 5 double, step_time_ms_max 6 double, infeed_percent_avg 7 double,
        infeed_percent_min 8 double, infeed_percent_max 9 double""",
    "MonitorResponse": "data 1 string, monitor_result 10 MonitorResult",
}
_ANALYSIS_MESSAGES = {
    "NewSessionRequest": """request 1 ProfileRequest, repository_root 2 string, hosts 3 string*,
        session_id 4 string""",
    "NewSessionResponse": "error_message 1 string, empty_trace 2 bool",
    "EnumSessionsRequest": "repository_root 1 string",
    "SessionInfo": "session_id 1 string, available_tools 2 string*",
    "EnumSessionsResponse": "error_message 1 string, sessions 2 SessionInfo*",
    "GetSessionToolDataRequest": """repository_root 1 string, session_id 2 string,
        tool_name 3 string, host_name 5 string""",
    "GetSessionToolDataResponse": "error_message 1 string, output_format 2 string, output 3 bytes",
}
messages = protos.messages(_PROFILER_MESSAGES | _ANALYSIS_MESSAGES)


class Signature(NamedTuple):
    """The classes of a method's two messages."""

    request: type[Message]
    response: type[Message]


#: The methods whose messages are not named after them.
_IRREGULAR_SIGNATURES = {
    START_METHOD: Signature(messages.ProfileRequest, messages.Empty),
    STOP_METHOD: Signature(messages.Empty, messages.Empty),
    SNAPSHOT_METHOD: Signature(messages.Empty, messages.ProfileResponse),
}


def signature_of(method: str) -> Signature:
    """The messages of a method of either service."""
    if method in _IRREGULAR_SIGNATURES:
        return _IRREGULAR_SIGNATURES[method]
    return Signature(getattr(messages, f"{method}Request"), getattr(messages, f"{method}Response"))


def profile_request(session: str, duration_s: float, python: bool) -> Message:
    """A ProfileRequest for the programs and all events, with Python's calls if `python` is set."""
    duration_ms = round(duration_s * 1000)
    options = messages.ProfileOptions(
        version=1,
        duration_ms=duration_ms,
        include_dataset_ops=True,
        host_tracer_level=2,
        device_tracer_level=1,
        python_tracer_level=1 if python else 0,
        enable_hlo_proto=True,
    )
    return messages.ProfileRequest(
        duration_ms=duration_ms,
        tools=[LATEST_PROFILE],
        opts=options,
        session_id=session,
        emit_xspace=True,
    )


def duration_of(request: Message) -> float:
    """The seconds that a ProfileRequest asks for. Too long a time is a ValueError."""
    # XLA's server goes by the options, but older clients fill in only the request's own field.
    duration_ms = request.opts.duration_ms or request.duration_ms
    if duration_ms == 0:
        return DEFAULT_DURATION_S
    check_duration("A capture's duration", duration_ms / 1000)
    return duration_ms / 1000


def check_duration(name: str, seconds: float) -> None:
    """Raises a ValueError, which calls the duration `name`, unless a capture may last this long."""
    if not 0.001 <= seconds <= MAX_DURATION_S:
        raise ValueError(
            f"{name} must be from 0.001 to {MAX_DURATION_S} seconds, got {seconds:,g}."
        )
