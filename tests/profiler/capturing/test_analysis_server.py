"""The server of a folder of captures."""

import json

import pytest

import oarlock as ol
from oarlock.profiler.capturing import protocol
from oarlock.profiler.capturing.analysis_server import AnalysisServer
from tests.profiler.capturing.calls import call, reply
from tests.profiler.traces import command, on_tpu, op, write


class TestAnalysis:
    @pytest.fixture
    def front(self, worker, tmp_path):
        self.workers = [worker(lambda _, name=name: reply(name)) for name in ("first", "second")]
        with AnalysisServer("0", str(tmp_path / "own"), self.workers) as server:
            self.address = server.address
            yield lambda method, **fields: call(
                server.address, protocol.ANALYSIS_SERVICE, method, **fields
            )

    def test_a_session_is_captured_listed_and_converted(self, front, tmp_path):
        made = front("NewSession", session_id="a", repository_root=str(tmp_path / "elsewhere"))
        assert (made.error_message, made.empty_trace) == ("", False)
        assert [path.name for path in tmp_path.iterdir()] == ["own"]
        assert "exists already" in front("NewSession", session_id="a").error_message
        (session,) = front("EnumSessions").sessions
        outputs = {
            tool: front(
                "GetSessionToolData", session_id="a", tool_name=tool, host_name=self.workers[1]
            )
            for tool in session.available_tools
        }
        assert {output.error_message for output in outputs.values()} == {""}
        assert outputs["xplane.pb"].output == reply("second")["xspace"]
        assert all(b"second" in output.output for output in outputs.values())
        both = front("GetSessionToolData", session_id="a", tool_name="report")
        assert (both.output_format, json.loads(both.output)["total_self_time_us"]) == ("json", 10)
        wrong = front("GetSessionToolData", session_id="a", tool_name="op_profil")
        assert "Did you mean 'op_profile'" in wrong.error_message

    def test_xprofs_client_starts_a_session(self, front, xprof, tmp_path):
        listed = f"{self.address},{self.workers[0]}"
        xprof.trace(self.address, str(tmp_path / "elsewhere"), listed, True, 100, 1, {})
        assert [op.name for op in ol.profiler.read(tmp_path / "own").ops] == ["first"]

    def test_only_listed_workers_are_contacted(self, front, worker):
        calls = []
        stranger = worker(calls.append, calls.append)
        refused = front("NewSession", hosts=[self.workers[0], stranger])
        assert "not among this server's workers" in refused.error_message and not calls
        assert (
            "duration must be" in front("NewSession", request={"duration_ms": 10**6}).error_message
        )

    def test_nothing_outside_its_folder_is_read_or_written(self, front, tmp_path):
        outside = write(tmp_path / "other/plugins/profile/s/h.xplane.pb", on_tpu(op("x", 0, 1)))
        captures = tmp_path / "own" / "plugins" / "profile"
        (captures / "link").symlink_to(outside.parent)
        front("NewSession", session_id="a")
        root = {"repository_root": str(outside.parent.parent)}
        for session in "../../../other/plugins/profile/s", str(outside.parent), "..", "link":
            assert front("NewSession", session_id=session).error_message
            got = front("GetSessionToolData", session_id=session, tool_name="xplane.pb")
            assert got.error_message and not got.output
        for fields in {"session_id": "s", **root}, {"session_id": "a", "host_name": "../link/h"}:
            assert not front("GetSessionToolData", tool_name="xplane.pb", **fields).output
        assert [s.session_id for s in front("EnumSessions", **root).sessions] == ["a"]
        assert list(outside.parent.iterdir()) == [outside]

    def test_there_must_be_something_to_serve(self, tmp_path, capsys):
        status, _, error = command(capsys, "serve", tmp_path, "--address", 0)
        assert status == 2 and "has no captures" in error
