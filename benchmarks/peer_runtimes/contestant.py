"""The driver's side of a worker."""

import json
import os
import signal
import statistics
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from peer_runtimes import worker


class Contestant:
    """A runtime's process. It is paused outside its turns, so that its threads cannot spin."""

    def __init__(
        self, name: str, python: str, folder: Path, variables: Mapping[str, str], stack: ExitStack
    ) -> None:
        self.name, self._folder, self._log = name, folder, folder / f"{name}.log"
        self._process = stack.enter_context(
            subprocess.Popen(
                [python, worker.__file__, name, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(self._log.open("w")),
                env={**os.environ, **variables},
                text=True,
                bufsize=1,
            )
        )
        stack.callback(self._process.send_signal, signal.SIGCONT)
        self.version = self._ask(None)["version"]
        self.seconds: list[float] = []
        self.peak_mb: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def take_turn(self) -> None:
        answer = self._ask("time")
        self.seconds.append(answer["seconds"])
        self.peak_mb = answer["peak_mb"]

    def head_maps(self, images: np.ndarray) -> list[np.ndarray]:
        np.save(self._folder / "images.npy", images)
        self._ask("run")
        with np.load(self._folder / "maps.npz") as maps:
            return list(maps.values())

    def _ask(self, request: str | None) -> Any:
        self._process.send_signal(signal.SIGCONT)
        if request:
            print(request, file=self._process.stdin)
        if self._process.stdout is None or not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self.name} failed:\n{self._log.read_text()[-2000:]}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)
