"""Cores and memory, on made-up machines."""

from types import SimpleNamespace

import pytest

from detection.utils import machine


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(("mask", "cores"), [({0, 4}, 1), ({0, 1}, 2), ({0, 1, 4, 5, 6}, 3)])
def test_sibling_threads_under_an_affinity_mask_count_once(monkeypatch, mask, cores):
    def text(path):
        is_topology = path.name == "thread_siblings_list"
        return str(int(path.parts[-3].removeprefix("cpu")) % 4) if is_topology else ""

    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: mask, raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 4)
    monkeypatch.setattr(machine, "_text", text)
    assert machine.physical_cores() == cores


@pytest.mark.parametrize(("answer", "cores"), [(6, 6), (None, 10)])
def test_apples_efficiency_cores_do_not_count(monkeypatch, answer, cores):
    def sysctlbyname(name, value, *_):
        if answer and name == b"hw.perflevel0.physicalcpu":  # older Macs have no such name
            value.contents.value = answer

    monkeypatch.setattr("psutil.cpu_count", lambda logical: 10)
    monkeypatch.setattr("os.cpu_count", lambda: 10)
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(machine, "_text", lambda _: "")
    assert machine.physical_cores() == machine.distinct_cores() == cores


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "3000", "memory.stat": "anon 1000\nfile 1500\nshmem 700\nshmem_thp 9"},
        {
            "memory/memory.limit_in_bytes": "3000",
            "memory/memory.stat": "shmem 5\ntotal_rss 1000\ntotal_rss_huge 9\ntotal_shmem 700",
        },
    ],
)
def test_a_containers_shared_memory_is_not_free(tmp_path, files):
    write(tmp_path / "sys/fs/cgroup", files)
    assert machine.available_memory(tmp_path) == 1300
