"""The shared figure style: a palette that is safe for color blindness, no pyplot state, and no mathtext parsing.

matplotlib reads its settings when a label is created, so figures must be built inside `use_report_style`:

>>> @use_report_style()
... def plot_prices():
...     figure = make_figure(4, 3)
...     figure.subplots().set_title("$5 ^^ $10")
...     return figure
>>> encode_data_uri(plot_prices())[:22]
'data:image/png;base64,'
"""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.figure import Figure

from clickheat.core.files import OutputPath, write_file_atomically
from clickheat.core.outputs import IMAGE_METADATA
from clickheat.data.ingest.privacy import redact_text

# The Okabe-Ito palette.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
BLUE = PALETTE[0]
ORANGE = PALETTE[1]
GRAY = "#6b7683"
TEXT_COLOR = "#1d2733"
GRID_COLOR = "#e6e9ed"
DPI = 130
CONTENT_WIDTH_INCHES = 10  # the approximate width of a page's content area

# The default font has no Chinese, Japanese or Korean glyphs. Such names are legible only in a page's text and tables.
RC_PARAMS = {
    "text.parse_math": False,
    "figure.constrained_layout.h_pad": 0.06,
    "figure.constrained_layout.w_pad": 0.06,
    "font.size": 9.5,
    "text.color": TEXT_COLOR,
    "axes.prop_cycle": f"cycler(color={PALETTE})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.labelcolor": TEXT_COLOR,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "grid.color": GRID_COLOR,
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "xtick.labelcolor": TEXT_COLOR,
    "ytick.labelcolor": TEXT_COLOR,
    "legend.frameon": False,
    "lines.linewidth": 1.8,
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply `RC_PARAMS` and restore the previous matplotlib settings on exit. This also works as a decorator."""
    with matplotlib.style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def make_figure(width_inches: float, height_inches: float) -> Figure:
    """Return an empty figure with constrained layout."""
    return Figure(figsize=(width_inches, height_inches), dpi=DPI, layout="constrained")


def format_label(text: str, max_length: int = 32) -> str:
    """Return `text` from the input data redacted, on one line, and truncated in the middle to `max_length`.

    >>> format_label("/shop/garden/furniture/benches", 13)
    '/shop/gar…hes'
    """
    printable_text = "".join(character if character.isprintable() else " " for character in redact_text(text))
    label = " ".join(printable_text.split())
    if len(label) <= max_length:
        return label
    suffix_length = max_length // 4
    prefix_length = max_length - suffix_length - 1
    return f"{label[:prefix_length]}…{label[-suffix_length:]}"


@use_report_style()
def encode_png(figure: Figure) -> bytes:
    """Return `figure` as the content of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata=IMAGE_METADATA)
    return buffer.getvalue()


def write_png(figure: Figure, path: OutputPath) -> None:
    """Write `figure` to `path` as a PNG file."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_png(figure))


def encode_data_uri(figure: Figure) -> str:
    """Return `figure` as a `data:` URI for embedding in a page."""
    return "data:image/png;base64," + base64.b64encode(encode_png(figure)).decode()
