"""The manifest: a hidden file that records the kind of a directory and which of its files clickheat wrote."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

MANIFEST_NAME = ".clickheat"

type DirectoryKind = Literal["run", "pictures", "segments", "rules", "trendiness", "evaluation"]

# A manifest of format 1 does not state its kind, so the kind is inferred from the files that it lists.
_KIND_BY_FILE_NAME = {
    "model.json": "run",
    "layout.json": "pictures",
    "segments.csv": "segments",
    "rules.csv": "rules",
    "trending.csv": "trendiness",
}


@dataclass(frozen=True)
class DirectoryManifest:
    """The kind of an output directory, and the names of the top-level entries that clickheat wrote in it."""

    kind: str
    file_names: frozenset[str]

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Return the manifest of `directory`, or None if it has none."""
        if not os.path.isfile(directory / MANIFEST_NAME):
            return None
        lines = (directory / MANIFEST_NAME).read_text(encoding="utf-8", errors="replace").splitlines()
        if lines and lines[0].startswith("kind: "):
            return cls(lines[0].removeprefix("kind: "), frozenset(lines[1:]))
        inferred_kinds = (kind for file_name, kind in _KIND_BY_FILE_NAME.items() if file_name in lines)
        return cls(next(inferred_kinds, "unknown"), frozenset(lines))

    def write(self, directory: Path) -> None:
        """Write the manifest into `directory`."""
        lines = [f"kind: {self.kind}", *sorted(self.file_names)]
        (directory / MANIFEST_NAME).write_text("\n".join(lines), encoding="utf-8")
