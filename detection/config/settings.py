"""A config as typed settings, which is how the rest of the program reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import reduce
from typing import Any

from yacs.config import CfgNode

from detection.config import options
from detection.config.keys import OPTIONS, SECTIONS
from detection.config.merging import ConfigValues, as_tree, flatten
from detection.config.training_options import TrainingSettings
from detection.structures import Tiling, as_size
from detection.utils.distributed import world
from detection.utils.errors import counted, notify
from detection.utils.machine import physical_cores, usable_cores
from detection.utils.threads import default_threads


@dataclass(frozen=True)
class Settings:
    """The value of every config key: `model.image_size` is `settings.model.image_size`."""

    schema: int
    system: options.SystemSettings
    model: options.ModelSettings
    preprocess: options.PreprocessSettings
    decode: options.DecodeSettings
    inference: options.InferenceSettings
    tiles: options.TileSettings
    dataset: options.DatasetSettings
    eval: options.EvalSettings
    int8: options.Int8Settings
    benchmark: options.BenchmarkSettings
    report: options.ReportSettings
    download: options.DownloadSettings
    training: TrainingSettings
    given: frozenset[str] = field(default=frozenset(), compare=False)  # keys that a layer has set

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> "Settings":
        """Merges layers of checked values over the defaults. Later layers win."""
        return cls._of_tree(as_tree(flatten(map(dict, layers))), frozenset().union(*layers))

    @classmethod
    def _of_tree(cls, tree: CfgNode, given: frozenset[str]) -> "Settings":
        sections = {name: _section(kind, tree[name]) for name, kind in SECTIONS.items()}
        return cls(schema=tree.schema, given=given, **sections)

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        """Returns a copy in which some keys have other values."""
        return self._of_tree(as_tree(self.as_dict() | dict(values)), self.given)

    def as_dict(self) -> ConfigValues:
        """Returns every value under its dotted key, for storing and comparing."""
        return {key: reduce(getattr, key.split("."), self) for key in OPTIONS}

    @property
    def is_benchmark(self) -> bool:
        return self.model.mode == "test_inference"

    @property
    def scenario(self) -> str | None:
        """The MLPerf scenario that is to be run, if any."""
        name = self.benchmark.scenario
        return name if self.is_benchmark and name != "none" else None

    @property
    def tiling(self) -> Tiling | None:
        """How images are cut into tiles, or None if they are not."""
        tiles = self.tiles
        if tiles.size == "auto" or not tiles.size:
            return None
        return Tiling(as_size(tiles.size), tiles.overlap, tiles.levels, tiles.merge_iou)

    @property
    def images_per_batch(self) -> int:
        """With tiles, the batch size counts tiles, and images are timed one by one."""
        return 1 if self.tiling else self.model.micro_batch_size

    @property
    def asks_for_ap(self) -> bool:
        return self.eval.metrics and (self.benchmark.accuracy or not self.is_benchmark)

    def goes_over_dataset(self, is_trained: bool) -> bool:
        """Tells whether every image is run. A benchmark does that only to score trained weights."""
        return not self.is_benchmark or (is_trained and self.asks_for_ap)

    def thread_count(self) -> int:
        """Returns the CPU threads that each network of this process gets."""
        wanted, ranks = self.system.threads, world().local_size
        if wanted > (cores := usable_cores()):  # they would spin, waiting for those without a core
            wanted = max(cores // ranks, 1)
            notify(
                f"This process may use {counted(cores, 'core')}, so --threads "
                f"{self.system.threads} is lowered to {wanted}."
            )
        if ranks > 1:  # torchrun has set torch's own default to 1
            return wanted or max(physical_cores() // ranks, 1)
        streams = self.benchmark.streams if self.is_benchmark else 1
        return max((wanted or min(default_threads(), cores)) // streams, 1)


def _section(kind: Any, node: CfgNode) -> Any:
    values = {
        x.name: _section(x.type, node[x.name]) if is_dataclass(x.type) else node[x.name]
        for x in fields(kind)
    }
    return kind(**values)
