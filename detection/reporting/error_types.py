"""The names of TIDE's error types (Bolya et al., 2020), by the word that analysis.json stores."""

ERROR_TYPES = {
    "class": ("classification", "well localised, but the wrong class"),
    "place": ("localisation", "the right class, but an IoU of only 0.1 to 0.5"),
    "class and place": ("both", "the wrong class, and an IoU of 0.1 to 0.5"),
    "duplicate": ("duplicate", "an object that a better detection has already matched"),
    "background": ("background", "no object there"),
    "missed": ("missed", "a false negative with no detection near it"),
}


def error_name(kind: str) -> str:
    return ERROR_TYPES[kind][0] if kind in ERROR_TYPES else kind
