"""Matplotlib style, figure output and shared drawing functions."""

import base64
import contextlib
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from asc_jax.report.formatting import sanitise_text
from asc_jax.storage import files

TEXT_COLOUR, GREY, LIGHT_GREY = "#1c2530", "#66717e", "#a9b3be"
MAX_CLASS_LABEL_COUNT = 100  # With more classes, names would overlap, so axes show class indices.

_FIGURE_WIDTH_INCHES = 10.0  # the width of the HTML page
_UNLABELLED_ROWS_HEIGHT_INCHES = 6.0
_GRID_COLOUR, _NOTICE_COLOUR = "#dde2e8", "#8a4b00"
# The colour-blind-safe palette of Okabe and Ito.
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")

_RC_PARAMS: dict[Any, Any] = {
    # Write text elements, so that the viewer supplies fonts for any script.
    "svg.fonttype": "none",
    "text.parse_math": False,  # Labels may contain `$`.
    "svg.hashsalt": "asc-jax",
    "pdf.fonttype": 42,  # TrueType: publishers reject the default, Type 3.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": TEXT_COLOUR,
    "axes.labelcolor": TEXT_COLOUR,
    "axes.edgecolor": GREY,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": TEXT_COLOUR,
    "ytick.labelcolor": TEXT_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # Automatic positioning measures every tick label again.
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={_PALETTE})",
    "grid.color": _GRID_COLOUR,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "image.interpolation": "none",
    "image.aspect": "auto",
    "savefig.dpi": 150,
}


@contextlib.contextmanager
def create_figure(
    path: Path, height_inches: float, notices: Sequence[str], *, include_pdf: bool = False
) -> Iterator[Figure]:
    """Yields a figure, and on exit saves it to `path` with `notices` as a footer."""
    lines = [line for notice in notices for line in textwrap.wrap(sanitise_text(notice), 160)]
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    file_format = path.suffix[1:].lower()
    is_svg = file_format == "svg"
    with matplotlib.rc_context(defaults | _RC_PARAMS), warnings.catch_warnings():
        if is_svg:
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        size_inches = _FIGURE_WIDTH_INCHES, height_inches + 0.14 * len(lines)
        figure = Figure(size_inches, layout="constrained")
        yield figure
        if lines:
            figure.supxlabel("\n".join(lines), x=0.005, ha="left", size=7.5, color=_NOTICE_COLOUR)
        if is_svg and (layout_engine := figure.get_layout_engine()):
            # `savefig` draws a figure twice if it has a layout engine, so run and remove it first.
            FigureCanvasSVG(figure)
            layout_engine.execute(figure)
            figure.set_layout_engine(None)
        with files.write_atomically(path) as temporary_path:
            metadata = {"Date": None} if is_svg else None
            figure.savefig(temporary_path, format=file_format, metadata=metadata)
        if include_pdf:
            with files.write_atomically(path.with_suffix(".pdf")) as temporary_path:
                figure.savefig(temporary_path, format="pdf", metadata={"CreationDate": None})


class FigureWriter:
    """Writes a page's figures as SVG files, and records their data URIs for embedding."""

    def __init__(
        self,
        output_directory: Path,
        notices: Sequence[str],
        prefix: str = "",
        *,
        include_pdf: bool = False,  # whether to write each figure as PDF too, for LaTeX
    ) -> None:
        self._output_directory, self._notices, self._prefix = output_directory, notices, prefix
        self._include_pdf = include_pdf
        self.data_uris: dict[str, str] = {}

    @contextlib.contextmanager
    def create_figure(self, name: str, height_inches: float) -> Iterator[Figure]:
        """Yields a figure. `name` becomes a file name, so it must not be user input."""
        path = self._output_directory / f"{self._prefix}{name}.svg"
        with create_figure(
            path, height_inches, self._notices, include_pdf=self._include_pdf
        ) as figure:
            yield figure
        payload = base64.b64encode(path.read_bytes()).decode()
        self.data_uris[name] = f"data:image/svg+xml;base64,{payload}"


def add_fixed_axes(figure: Figure, width_inches: float, height_inches: float) -> Axes:
    """Adds axes of a fixed size, since constrained layout clips labels at a fixed aspect ratio."""
    figure.set_layout_engine(None)
    figure_width, figure_height = figure.get_size_inches()
    left = ((figure_width - width_inches) / 2 + 0.5) / figure_width
    bottom = 1 - (height_inches + 0.3) / figure_height
    width, height = width_inches / figure_width, height_inches / figure_height
    return figure.add_axes((left, bottom, width, height))


def get_colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def get_rows_height_inches(row_count: int) -> float:
    if row_count > MAX_CLASS_LABEL_COUNT:
        return _UNLABELLED_ROWS_HEIGHT_INCHES
    return row_count * (0.24 if row_count <= 20 else 0.14)


def set_row_labels(
    axes: Axes, names: Sequence[str], *, max_length: int = 28, font_size: float = 9
) -> None:
    labels = [textwrap.fill(sanitise_text(name, max_length), 42) for name in names]
    axes.set_yticks(range(len(names)), labels, size=font_size)


def set_class_labels(axes: Axes, classes: Sequence[str]) -> None:
    """Labels rows of the height that `get_rows_height_inches` allots."""
    if len(classes) <= MAX_CLASS_LABEL_COUNT:
        set_row_labels(axes, classes, font_size=9 if len(classes) <= 20 else 7)
    else:
        axes.set_ylabel("class index")


def set_column_labels(
    axes: Axes, names: Sequence[str], *, font_size: float = 9, force_rotation: bool = False
) -> None:
    labels = [sanitise_text(name, 28) for name in names]
    text_options: dict[str, Any] = {"size": font_size}
    if force_rotation or len(labels) * (max(map(len, labels)) + 2) > 90:
        text_options |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(labels)), labels, **text_options)


def add_legend(axes: Axes, handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    """Adds a legend above `axes`, where it does not cover the data."""
    labels = [sanitise_text(name, 60) for name in names]
    widths = [len(label) + 8 for label in labels]
    column_count = len(labels) if sum(widths) <= 115 else max(1, 115 // max(widths))
    options = {"loc": "lower left", "bbox_to_anchor": (0, 1), **options}
    axes.legend(handles, labels, ncols=column_count, borderaxespad=0.1, **options)


def draw_heatmap(
    axes: Axes, values: np.ndarray, vmax: float, gamma: float = 1, **options: Any
) -> AxesImage:
    """Draws `values` on a scale of 0 to `vmax`. A `gamma` below 1 emphasises small values."""
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return axes.imshow(values, norm=PowerNorm(gamma, 0, vmax), **{"cmap": "Blues", **options})


def annotate_cells(
    axes: Axes, values: np.ndarray, mask: np.ndarray, *, is_dark_cell: np.ndarray
) -> None:
    """Writes `values` into the heat map cells selected by `mask`, in white where `is_dark_cell`."""
    text_options: dict[str, Any] = {"ha": "center", "va": "center_baseline", "in_layout": False}
    for row, column in np.argwhere(mask).tolist():
        text = f"{values[row, column]:.0f}"
        size = 8 if len(text) < 5 else 6
        colour = "white" if is_dark_cell[row, column] else TEXT_COLOUR
        axes.text(column, row, text, size=size, c=colour, **text_options)


def draw_error_bar(
    axes: Axes, row: int, fraction: float, interval: Sequence[float] | None, colour: str
) -> None:
    """Draws `fraction` and its confidence `interval` horizontally, in percent."""
    if interval:
        axes.plot([100 * bound for bound in interval], [row, row], c=colour, lw=2)
    axes.plot(100 * fraction, row, "o", c=colour, ms=7)


def label_error_bar_panels(panels: Sequence[Axes], row_count: int, reference: str) -> None:
    """Labels an accuracy panel, and an optional panel of differences from `reference`."""
    panels[0].set(xlabel="accuracy, %", ylim=(row_count - 0.4, -0.6))
    panels[0].grid()
    for axes in panels[1:]:
        axes.axvline(0, c=TEXT_COLOUR, lw=1)
        axes.set(xlabel=f"paired difference from {reference}, percentage points")
        axes.grid()
