"""The input settings of a library's detector: its defaults, overridden by the user's."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from detection.config.keys import OPTIONS
from detection.config.settings import Settings
from detection.processing.preprocessing import Preprocessing
from detection.structures import Size
from detection.utils.errors import InputError, notify


@dataclass(frozen=True)
class LibraryInput:
    """How images are prepared, and for which size. With short-side, that is a square."""

    preprocessing: Preprocessing
    size: Size

    @property
    def values(self) -> dict[str, Any]:
        """The config keys that ask for this size and resize mode."""
        size = OPTIONS["model.image_size"].parse(list(self.size))
        return {"model.image_size": size, "inference.resize": self.preprocessing.resize}

    def overruled_by(
        self, settings: Settings, name: str, filters: Collection[str]
    ) -> "LibraryInput":
        """Applies the user's settings, and refuses those that could have no effect.

        Args:
            name: What messages call the model.
            filters: The values of `preprocess.filter` that its library has.
        """
        defaults, how = self.preprocessing, self.preprocessing.overruled_by(settings)
        size = settings.model.input_size if "model.image_size" in settings.given else self.size
        is_resized, is_short_side = how.resize != "none", how.resize == "short-side"
        if how.resize not in (modes := dict.fromkeys([defaults.resize, "stretch"])):
            raise InputError(
                f"{name} supports only --resize {' or '.join(modes)}, not {how.resize}. Leave out "
                "--resize."
            )
        if how.filter not in (defaults.filter, *filters):
            raise InputError(
                f"{name} supports only preprocess.filter {' or '.join(filters)}, not {how.filter}. "
                "Leave out preprocess.filter."
            )
        without_effect = {
            "preprocess.padding": settings.preprocess.padding != "auto",
            "preprocess.alignment": settings.preprocess.alignment != "auto",
            "preprocess.rounding": settings.preprocess.rounding != "auto",
            "preprocess.long_side": how.long_side != defaults.long_side and not is_short_side,
            "preprocess.filter": how.filter != defaults.filter and not is_resized,
            "--image-size": size != self.size and not is_resized,
            "model.input_channels": settings.model.input_channels != 3,
        }
        if key := next((key for key, is_idle in without_effect.items() if is_idle), None):
            raise InputError(
                f"{key} has no effect on {name} with the resize mode {how.resize}. Leave it out."
            )
        if is_short_side and size.width != size.height:
            raise InputError(
                f"--image-size sets the short side for {name}, so give one number, not {size}. "
                "For a fixed size, add --resize stretch."
            )
        if is_short_side and 0 < how.long_side < size.width:
            notify(
                f"No image will reach the short side of {size.width}, because the long side is "
                f"limited to {how.long_side}. Set preprocess.long_side to change that."
            )
        return LibraryInput(how, size)
