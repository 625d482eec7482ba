"""Several ranks of the command line, forked from one process that has done the slow imports."""

import gc
import multiprocessing
import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

_CONTEXT = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
_CONTEXT.set_forkserver_preload(
    [
        "detection.cli.train",
        "detection.cli.measure",
        "detection.runtimes.pipelined",
        "torch._dynamo",
    ]
)


def _rank(words, environment, before):
    from detection.cli.main import main

    gc.freeze()  # a collection would copy the pages that it shares with the server
    os.environ.update(environment)
    for stream in (sys.stdout, sys.stderr):
        log = f"rank{environment['RANK']}.{stream.fileno()}"
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    if before:
        before(int(environment["RANK"]))
    sys.exit(main(words))


def run_ranks(count, *words, before=None):
    """With torchrun's variables. `before` is called in each rank with its number."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words = [*map(str, words), "--no-report", "--num-workers", "0", "--cpu"]
    shared = dict(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count
    )
    shared |= dict(YOLOMETER_HOME=os.environ["YOLOMETER_HOME"])
    processes = []
    for rank in range(count):
        environment = {k: str(v) for k, v in (shared | dict(RANK=rank, LOCAL_RANK=rank)).items()}
        processes.append(_CONTEXT.Process(target=_rank, args=(words, environment, before)))
        processes[-1].start()
    try:
        for process in processes:
            process.join(240)
        statuses = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
    out, err = ([Path(f"rank{n}.{fd}").read_text() for n in range(count)] for fd in (1, 2))
    return SimpleNamespace(statuses=statuses, out=out, err=err)
