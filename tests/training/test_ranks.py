"""Several ranks give what one process gives."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from detection import InputError
from detection.benchmark.alignment.backward import Trajectory, compare
from detection.benchmark.measurement import Measurement
from detection.models.opening import open_model
from detection.models.yolov4.staging import cut_into_stages
from tests.conftest import ROOT
from tests.support.checks import assert_same_maps
from tests.support.ranks import run_ranks

# The backbone's features and the first head's map are all made before the last cut.
SPLITS = ["model.pipeline_splits", "[backbone.stage4.block.leave, head.p4]"]
ONE_SPLIT = ["model.pipeline_splits", "[neck.top_down.p3]"]


@pytest.fixture
def scenes(start):
    words = ["--weights", start, "--data", "generated", "dataset.scenes", 7, "--image-size", 128]
    return [*words, "--obj-threshold", 1e-4, "--class-conf-threshold", 1e-5]


def record(folder):
    return json.loads(Path(folder, "result.json").read_text())


def detections(folder):
    found = json.loads(Path(folder, "detections.json").read_text())
    assert len({row["image_id"] for row in found}) == 7
    return found


def succeeded(result):
    assert result.statuses == [0] * len(result.statuses), result.err
    assert not any(result.out[1:] + result.err[1:])
    return result


def assert_close_detections(actual, expected):
    def table(found):
        rows = [(x["image_id"], x["category_id"], *x["bbox"], 1e3 * x["score"]) for x in found]
        return torch.tensor(rows, dtype=torch.float64)

    assert len(actual) == len(expected)
    assert torch.cdist(table(actual), table(expected)).amin(dim=1).max() < 0.05


@pytest.mark.parametrize(("ranks", "shares"), [(2, [4, 3]), (3, [3, 2, 2])])
def test_evaluation_is_sharded_without_padding(cli, scenes, ranks, shares):
    words = [*scenes, "--micro-batch-size", 2, "--threads", 1]
    alone = cli(*words)
    succeeded(run_ranks(ranks, *words, "--output", "run"))
    assert detections("run") == detections(alone.folder)
    assert record("run")["accuracy"] == alone.record["accuracy"]
    assert [rank["images"] for rank in record("run")["ranks"]] == shares


def die_in_the_second_batch(rank):
    def run(self, batch):
        if calls and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(batch)
        return original(self, batch)

    original, calls, Measurement.run = Measurement.run, [], run


def test_a_dead_rank_ends_the_job_and_other_ranks_resume_it(cli, scenes, built_engine):
    result = run_ranks(2, *scenes, "--output", "run", before=die_in_the_second_batch)
    assert result.statuses == [2, -signal.SIGKILL]
    assert "Rank 0 lost its connection to another rank" in result.err[0]
    assert "Traceback" not in result.err[0]
    shutil.copytree("run", "copy")
    assert "Resumed after 2 of 7" in succeeded(run_ranks(3, "--resume", "run")).err[0]
    assert cli("--resume", "copy", "--threads", 2).status == 0
    assert detections("run") == detections("copy") == detections(cli(*scenes).folder)


def use_other_images(rank):
    os.chdir(f"machine{rank}")


def test_machines_with_different_files_are_refused(squares):
    for rank in (0, 1):
        shutil.copytree(squares.data, f"machine{rank}/data")
    shutil.copy(squares.images / "0.png", "machine1/data/images/val/4.png")
    result = run_ranks(2, *squares.words[:6], "--data", "data", before=use_other_images)
    assert result.statuses == [2, 2]
    assert "Rank 1 differs from rank 0 in the images" in result.err[0]


def test_a_training_from_different_weights_is_refused(cli, squares):
    for rank, bias in enumerate((b"\x20\xc1", b"\x21\xc1")):
        Path(f"machine{rank}").mkdir()
        Path(f"machine{rank}/w").write_bytes(
            squares.weights.read_bytes().replace(b"\x20\xc1", bias)
        )
    result = run_ranks(2, "train", *squares.words, "--weights", "w", before=use_other_images)
    assert result.statuses == [2, 2]
    assert "differs from rank 0 in the weights" in result.err[0]


def test_replicas_add_their_throughput_up(squares):
    words = ["--benchmark", "--iterations", 6, "benchmark.settle_seconds", 0, "--output", "run"]
    result = succeeded(run_ranks(2, *squares.words, *words))
    ranks = record("run")["ranks"]
    assert [(rank["rank"], rank["latency_ms"]["count"]) for rank in ranks] == [(0, 6), (1, 6)]
    assert 2 * ranks[0]["threads"] <= max(len(os.sched_getaffinity(0)), 2)
    longest = max(sum(rank["latency_ms"]["samples"]) for rank in ranks)
    assert record("run")["images_per_second"] == pytest.approx(12_000 / longest, rel=1e-3)
    assert len(record("run")["batch_sizes"]) == 12
    assert "in all" in result.out[0]


@pytest.mark.parametrize(
    ("config", "splits"),
    [
        ("yolov4_tiny.yaml", ["layers.7", "layers.24", "layers.32"]),
        ("yolov4_p5.yaml", ["backbone.stage2.block.pairs.0.second.norm", "neck", "head.p5"]),
    ],
)
def test_stages_in_a_row_are_the_whole_network(config, splits):
    narrow = {"model.width_multiple": 0.125, "model.depth_multiple": 0.1} if "p5" in config else {}
    network = open_model(config, narrow | {"model.image_size": 64}, "test").network()
    values = images = (torch.rand(2, 3, 64, 64),)
    for stage in cut_into_stages(network, splits):
        values = stage(*values)
    assert_same_maps(values, network(*images), tolerance=0)
    for wrong, message in ((splits[::-1], "empty stage"), (["nack"], "no module nack")):
        with pytest.raises(InputError, match=message):
            cut_into_stages(network, wrong)


@pytest.mark.parametrize(("ranks", "splits"), [(3, SPLITS), (4, ONE_SPLIT)])
def test_a_pipeline_finds_what_the_whole_model_does(cli, scenes, ranks, splits):
    words = [*scenes, "--micro-batch-size", 3, "--runtime", "eager"]
    succeeded(run_ranks(ranks, *words, *splits, "--output", "run"))
    assert_close_detections(detections("run"), detections(cli(*words).folder))
    assert sorted(record("run")["batch_sizes"]) == [1, 3, 3]


@pytest.mark.parametrize(
    ("words", "message"),
    [(SPLITS, "must be a multiple of 3"), ([*ONE_SPLIT, "--resize", "rect"], "one fixed shape")],
)
def test_what_a_pipeline_cannot_do(scenes, words, message):
    result = run_ranks(2, *scenes, *words)
    assert result.statuses == [2, 2]
    assert message in result.err[0]


ONE_STEP = [
    *("--epochs", 1, "training.frozen_norms", True, "training.warmup_epochs", 0),
    *("training.max_gradient_norm", 5, "training.average_decay", 0),
]


thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


def trajectory(folder, start):
    """After one step of SGD, the momentum is the gradient."""
    before, state = load_file(start), load_file(Path(folder, "last.safetensors"))
    gradients = {name: x for name, x in state.items() if name.endswith("momentum_buffer")}
    changes = {name: state[name] - x for name, x in before.items() if x.is_floating_point()}
    epoch = json.loads(Path(folder, "history.json").read_text())["epochs"][0]
    figures = {name: torch.tensor([x]) for name, x in epoch["losses"].items()}
    figures["norm"] = torch.tensor([epoch["gradient_norm"]])
    return Trajectory(figures, gradients, changes, before)


@pytest.mark.parametrize(
    ("ranks", "words", "both"),
    [
        (1, ["--micro-batch-size", 2, "--accumulate", 4], []),
        (
            1,
            ["--micro-batch-size", 8, "model.recomputation_ckpts", "[backbone.*, neck.*, head]"],
            [],
        ),
        (2, ["--micro-batch-size", 2, "--accumulate", 2], []),
        (3, ["--micro-batch-size", 2, "--accumulate", 4, *SPLITS], []),
        thorough(3, ["--batch-size", 4, "--accumulate", 2, *SPLITS], ["--freeze", "backbone"]),
        thorough(4, ["--micro-batch-size", 2, "--accumulate", 2, *ONE_SPLIT], []),
    ],
    ids=["accumulated", "recomputed", "replicas", "pipeline", "frozen stage", "pipeline replicas"],
)
def test_one_step_equals_the_plain_step(cli, brief, start, ranks, words, both):
    plain = cli(
        *brief, *ONE_STEP, *both, "--micro-batch-size", 8, "model.recomputation_ckpts", "[]"
    )
    words = [*brief, *ONE_STEP, *both, *words, "--output", "run"]
    assert cli(*words).status == 0 if ranks == 1 else succeeded(run_ranks(ranks, *words))
    differences = compare(trajectory("run", start), trajectory(plain.folder, start))
    assert len(differences["gradients"]) > 100
    worst = {
        kind: max(x.relative for x in tensors.values()) for kind, tensors in differences.items()
    }
    assert max(worst.values()) < 2e-3, worst
    assert record("run")["data"]["images"] == 3


def count_synchronisations(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.nn.parallel import DistributedDataParallel

    def hook(group, bucket):
        if bucket.is_last():
            with Path(f"synchronised{rank}").open("a") as log:
                log.write("x")
        return allreduce_hook(group, bucket)

    @functools.wraps(DistributedDataParallel.__init__)
    def create(self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.register_comm_hook(self.process_group, hook)

    original, DistributedDataParallel.__init__ = DistributedDataParallel.__init__, create


def test_replicas_synchronise_once_a_step_and_a_pipeline_resumes_them(brief):
    words = [*brief, "--micro-batch-size", 1, "--accumulate", 2, "--epochs", 1, "--output", "run"]
    succeeded(run_ranks(2, *words, before=count_synchronisations))
    assert Path("synchronised1").read_text() == "xx"
    more = ["--epochs", 2, "--accumulate", 4, *ONE_SPLIT, "--precision", "bfloat16"]
    result = succeeded(run_ranks(2, "train", "--resume", "run", *more))
    assert "the number of replicas was 2 and is 1" in result.err[0]
    assert [x["steps"] for x in json.loads(Path("run/history.json").read_text())["epochs"]] == [
        2,
        4,
    ]


@pytest.fixture
def two_namespaces():
    """Joined by one virtual cable, and to nothing else."""

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True).returncode

    names = [f"yolometer{os.getpid()}-{n}" for n in (0, 1)]
    if not shutil.which("ip") or any(ip(f"netns add {name}") for name in names):
        pytest.skip("network namespaces need iproute2 and root")
    try:
        if ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"):
            pytest.skip("the kernel has no virtual Ethernet")
        for number, name in enumerate(names, start=1):
            for words in (
                f"addr add 10.7.0.{number}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                assert ip(f"-n {name} {words}") == 0
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


@pytest.mark.thorough
def test_torchrun_across_two_network_namespaces(cli, scenes, two_namespaces):
    words = [*scenes, "--threads", 1, "--cpu", "--no-report"]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        2,
        "--master-addr",
        "10.7.0.1",
    ]
    nodes = [
        subprocess.Popen(
            map(str, ["ip", "netns", "exec", name, *torchrun, "--node-rank", n, ROOT / "run.py", *words, "--output", f"node{n}"]),
            env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
        )
        for n, name in enumerate(two_namespaces)
    ]  # fmt: skip
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert detections("node0") == detections(cli(*words).folder)
    assert len(record("node0")["ranks"]) == 2
    assert not Path("node1").exists()
