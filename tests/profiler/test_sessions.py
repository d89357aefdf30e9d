"""Which files a path stands for."""

import os

import oarlock as ol
from tests.profiler.traces import (
    event,
    on_tpu,
    op,
    self_times,
    write,
)


def test_a_run_folder_gives_its_latest_capture_with_all_hosts(tmp_path):
    captures = tmp_path / "run [1]" / "plugins" / "profile"
    os.utime(write(captures / "z" / "a.xplane.pb", on_tpu(op("old", 0, 1))), (0, 0))
    for host, time in {"a": 3, "b": 4}.items():
        write(captures / "new" / f"{host}.xplane.pb", on_tpu(op("dot.1", 0, time)))
    write(captures / "new" / "c.xplane.pb", on_tpu(host=[event("sleep", 0, 9)]))
    (captures / "new" / "a.trace.json.gz").write_bytes(b"unread")
    profile = ol.profiler.read(tmp_path / "run [1]")
    assert self_times(profile.ops) == {"dot.1": 7}
    assert profile.devices == ("a /device:TPU:0", "b /device:TPU:0")
    assert profile.notes == ("Nothing ran on c.",)


def test_a_folder_of_links(steps):
    (links := steps.parent / "links").mkdir()
    (links / steps.name).symlink_to(steps)
    (links / "gone.xplane.pb").mkdir()
    assert ol.profiler.read(links).total_self_time_us == 100
