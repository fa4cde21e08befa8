"""A fitted segmentation, which is saved in segments.json so that later users are assigned to the same segments."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from clickheat.core.errors import ClickheatError
from clickheat.core.files import OutputPath, write_file_atomically, write_json
from clickheat.inference.migrations import upgrade_segments
from clickheat.training.clustering import Clustering

FORMAT_VERSION = 2
MAX_SEGMENT_COUNT = 24


@dataclass(frozen=True, kw_only=True)
class Segmentation:
    """A projection of one run's embeddings, the k-means centroids in the projected space, and the segment names."""

    run_fingerprint: str  # identifies the run that computed the embeddings
    mean: list[float]
    axes: list[list[float]]  # the principal components, then any logit axis; the first two are the map's axes
    centroids: list[list[float]]  # (clusters, axes)
    silhouettes: dict[str, float]  # by candidate segment count; empty if the count was specified
    lapsed_after_us: int | None = None  # moments at midnights only: users inactive for this long form the last segment
    names: list[str] | None = None  # None until the segments are named

    @property
    def has_lapsed_segment(self) -> bool:
        """Whether the last segment holds the lapsed users, and so has no centroid."""
        return self.lapsed_after_us is not None

    @property
    def segment_count(self) -> int:
        """The number of segments, including the lapsed segment."""
        return len(self.centroids) + self.has_lapsed_segment

    @classmethod
    def from_clustering(cls, clustering: Clustering, run_fingerprint: str, lapsed_after_us: int | None = None) -> Self:
        """Create an unnamed segmentation from the arrays of `clustering`."""
        return cls(
            run_fingerprint=run_fingerprint,
            mean=clustering.mean.tolist(),
            axes=clustering.axes.tolist(),
            centroids=clustering.centroids.tolist(),
            silhouettes={str(count): score for count, score in clustering.silhouettes.items()},
            lapsed_after_us=lapsed_after_us,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that is stored in segments.json."""
        return {
            "model": self.run_fingerprint,
            "mean": self.mean,
            "axes": self.axes,
            "centres": self.centroids,
            "silhouettes": self.silhouettes,
            "lapsed_after": self.lapsed_after_us,
            "names": self.names,
        }

    @classmethod
    def from_json(cls, json_data: dict[str, Any]) -> Self:
        """Restore an instance from the result of `to_json`."""
        return cls(
            run_fingerprint=json_data["model"],
            mean=json_data["mean"],
            axes=json_data["axes"],
            centroids=json_data["centres"],
            silhouettes=json_data["silhouettes"],
            lapsed_after_us=json_data["lapsed_after"],
            names=json_data["names"],
        )

    def assign_embeddings(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the 1-based number of the nearest centroid, and two map coordinates, for each row of `embeddings`."""
        points = (embeddings - np.array(self.mean)) @ np.array(self.axes).T
        centroids = np.array(self.centroids)
        # These squared distances omit the squared norm of each point, which does not affect the argmin.
        distances = (centroids**2).sum(1) - 2 * points @ centroids.T
        return distances.argmin(1) + 1, points[:, :2].copy()


def check_segment_count(segment_count: int | None) -> None:
    """Raise a ClickheatError if `segment_count`, the value of --k, is out of range."""
    if segment_count is not None and not 2 <= segment_count <= MAX_SEGMENT_COUNT:
        raise ClickheatError(
            f"--k cannot be {segment_count}. Pass an integer from 2 to {MAX_SEGMENT_COUNT}, or omit the option."
        )


def read_segments(path: Path) -> list[Segmentation]:
    """Return the segmentations saved at `path`, the most recently used last, or an empty list if there is no file."""
    if not path.exists():
        return []
    try:
        json_data = json.loads(path.read_text(encoding="utf-8"))
        if json_data["format_version"] > FORMAT_VERSION:
            raise ValueError(f"a newer clickheat wrote it, in format {json_data['format_version']}")
        segmentations = [Segmentation.from_json(entry) for entry in upgrade_segments(json_data)["segments"]]
        for segmentation in segmentations:
            _check_shapes(segmentation)
        return segmentations
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        raise ClickheatError(
            f"{path} cannot be read as saved segments ({error}). Restore it from a backup, or pass another file as "
            "--segments."
        ) from error


def write_segments(segmentations: list[Segmentation], path: Path | OutputPath) -> None:
    """Write `segmentations`, the most recently used last, to `path` as JSON."""
    entries = [segmentation.to_json() for segmentation in segmentations]
    with write_file_atomically(path) as temporary_path:
        write_json({"format_version": FORMAT_VERSION, "segments": entries}, temporary_path)


def _check_shapes(segmentation: Segmentation) -> None:
    """Raise an exception if the arrays and names of `segmentation` have incompatible shapes."""
    segmentation.assign_embeddings(np.array([segmentation.mean]))
    if segmentation.names is not None and len(segmentation.names) != segmentation.segment_count:
        raise ValueError(f"it has {len(segmentation.names)} names for {segmentation.segment_count} segments")
