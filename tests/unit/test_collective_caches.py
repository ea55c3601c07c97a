"""What is remembered to make a collective cheap must still follow the job."""

import os

from rankdbg.common.formats import crash_buffer
from rankdbg.job.integrations.torch import groups
from rankdbg.job.runtime.descriptors import map_file, move_up


class ProcessGroup:
    pass


def test_the_longest_timeout_follows_groups_that_come_change_and_go():
    short, long = ProcessGroup(), ProcessGroup()
    groups.keep_timeout(short, 10)
    seen = [groups.longest_timeout()]
    groups.keep_timeout(long, 60)
    seen.append(groups.longest_timeout())
    groups.timeouts[long].change(30, is_nccl=False)
    seen.append(groups.longest_timeout())
    del long
    seen.append(groups.longest_timeout())
    del short
    assert [*seen, groups.longest_timeout()] == [10, 60, 30, 10, None]


def test_the_crash_buffer_tells_repeated_calls_apart_and_keeps_a_long_row_in_its_slot():
    buffer = crash_buffer.CrashBuffer()
    buffer.open(move_up, map_file)
    for seq in range(1, 41):
        place = {"file": "/job" + "s" * 600 * (seq % 2), "line": 7, "function": "main"}
        wait = {
            "op": "all_reduce",
            "group": "the world group",
            "key": "0:0:2",
            "seq": seq,
            "called_at": place,
        }
        buffer.log(wait, [(seq % 3, 4)], "torch.float32")
    ops = crash_buffer.read(buffer.descriptor)["ops"]
    os.close(buffer.descriptor)
    assert [(op["seq"], op["shapes"], op["line"], op["file"][:5]) for op in ops] == [
        (seq, [[seq % 3, 4]], 7, "/job" + "s" * (seq % 2)) for seq in range(25, 41)
    ]
