"""Finding the limit in the files that each kind of system shows."""

import pytest

from flowcage.engine.memory.limit import find_limit

MIB = 1 << 20
NONE_V1 = "9223372036854771712"
V1 = "1 0 0:1 {root} {tree} rw,nosuid shared:3 - cgroup cgroup rw,memory"
V2 = "1 0 0:1 {root} {tree} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"


def system(folder, groups, mount, root, files):
    texts = {f"tree/{name}": text for name, text in files.items()}
    texts["proc/meminfo"] = "MemTotal:  1048576 kB\nMemAvailable:  524288 kB\nSwapTotal: 1024 kB\nSwapFree: 1024 kB\n"
    texts["proc/self/cgroup"] = groups
    texts["proc/self/mountinfo"] = "2 0 8:1 / / rw - ext4 /dev/a rw\n" + mount.format(root=root, tree=folder / "tree")
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n" if name.startswith("tree") else text)
    return find_limit(folder / "proc")


@pytest.mark.parametrize(
    ("groups", "mount", "root", "files", "mebibytes"),
    [
        pytest.param("0::/", V2, "/", {"memory.max": 256 * MIB}, 256, id="a container with its own namespace"),
        pytest.param("0::/a/b", V2, "/", {"a/b/memory.max": "max", "a/memory.max": 300 * MIB}, 300, id="a parent's"),
        pytest.param("0::/a", V2, "/", {"a/memory.max": 300 * MIB, "a/memory.high": 200 * MIB}, 200, id="memory.high"),
        pytest.param("4:memory:/d/x\n0::/", V1, "/d/x", {"memory.limit_in_bytes": 128 * MIB}, 128, id="Docker on v1"),
        pytest.param("4:memory:/a", V1, "/", {"a/memory.limit_in_bytes": NONE_V1}, 1025, id="no limit on v1"),
        pytest.param("0::/a", V2, "/", {"a/memory.max": 4096 * MIB}, 1025, id="more than the machine has"),
        pytest.param("0::/a", V2, "/other", {"memory.max": 64 * MIB}, 1025, id="another cgroup's mount"),
        pytest.param("", V2, "/", {}, 1025, id="no cgroup"),
    ],
)
def test_the_lowest_limit_is_found(tmp_path, groups, mount, root, files, mebibytes):
    assert system(tmp_path, groups, mount, root, files).size == mebibytes * MIB


def test_cached_files_do_not_count_as_used(tmp_path):
    stat = "anon 100\nfile 9000\nshmem 20\npagetables 3\nslab_reclaimable 7000"
    files = {"memory.max": MIB, "memory.stat": stat, "memory.events": "oom 5\noom_kill 2", "memory.oom.group": 1}
    limit = system(tmp_path, "0::/", V2, "/", files)
    assert (limit.used(), limit.kills(), limit.kills_all) == (123, 2, True)


def test_a_machine_counts_its_swap(tmp_path):
    assert system(tmp_path, "", V2, "/", {}).used() == 512 * MIB


def test_without_proc_there_is_no_limit(tmp_path):
    assert find_limit(tmp_path) is None
