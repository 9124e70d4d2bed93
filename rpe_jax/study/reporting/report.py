"""A study's results as Markdown, LaTeX, HTML, CSV and JSON, with users' text kept as text."""

import base64
import csv
import functools
import html
import logging
import os
import re
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rpe_jax._errors import UsageError
from rpe_jax._files import make_folder, reading, user_path, write_atomically, write_json
from rpe_jax._plots import try_drawing
from rpe_jax._text import csv_lines, csv_text, for_excel, printable
from rpe_jax.study.reporting.pooling import read_study
from rpe_jax.study.reporting.summary import StudySummary
from rpe_jax.study.reporting.tables import ReportTable, flat_rows, headline, main_tables, probe_tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

logger = logging.getLogger("rpe_jax")


class Report:
    """The statistics of a study, or of any folder of runs. It imports no module that a run names.

    Args:
        folder: searched for run folders, to any depth.
        baseline: a variant's label or encoding. By default the first variant.
        data: if the folder has runs on different data, the name or fingerprint of the one to report.
        metric: any of the task's. By default the one that `compare` was given, or else the task's first.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        baseline: str | None = None,
        data: str | None = None,
        metric: str | None = None,
    ) -> None:
        self._summary = StudySummary(read_study(folder, data, metric), baseline)
        self.folder = self._summary.study.path
        self._title = f"Study {self.folder.resolve().name}"
        self._main = main_tables(self._summary)
        self._probes = probe_tables(self._summary)
        self.tables = self._main + self._probes

    def __str__(self) -> str:
        """The verdicts, in a sentence or two."""
        return printable(headline(self._summary))

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints. Accuracies are fractions, and a value that cannot be computed is None."""
        return self._summary.to_json()

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each variant, with the columns of the CSV file."""
        import pandas as pd

        frame = pd.DataFrame(flat_rows(self._summary))
        return frame.astype({name: float for name in frame if frame[name].isna().to_numpy().all()})

    def to_csv(self) -> str:
        """A row for each variant, at full precision."""
        return csv_text(flat_rows(self._summary))

    def to_markdown(self) -> str:
        """All tables."""
        head = f"# {markdown_text(self._title)}\n\n{markdown_text(str(self))}\n"
        return "\n".join([head, *map(markdown_table, self.tables)])

    def to_latex(self) -> str:
        """A whole document with all tables."""
        lines = [_PREAMBLE, rf"\section*{{{latex_text(self._title)}}}", latex_text(str(self))]
        return "\n".join([*lines, *map(latex_table, self.tables), r"\end{document}"]) + "\n"

    def to_html(self) -> str:
        """A self-contained page with all tables and plots."""
        images = {name: html_image(PLOTS[name], png) for name, png in self._pngs.items()}
        forest = images.pop("forest", "")
        body = [forest, *map(html_table, self._main), *images.values(), *map(html_table, self._probes)]
        title = html_text(self._title)
        return (
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<main>\n<h1>{title}</h1>\n"
            f'<p class="lead">{html_text(str(self))}</p>\n{"".join(body)}</main>\n</body>\n</html>\n'
        )

    def figures(self) -> "dict[str, Figure]":
        """New Matplotlib figures: `forest`, `curves`, `time`, `sparsity` and `contexts`, where results allow them."""
        figures = {name: self._draw(name) for name in PLOTS}
        return {name: figure for name, figure in figures.items() if figure is not None}

    def write(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write every format, the plots and the runs' predictions, by default to `report/`. Return the page's path."""
        out = self.folder / "report" if folder is None else user_path(folder)
        make_folder(out)
        files: dict[str, str | bytes] = {
            "report.html": self.to_html(),
            "report.md": self.to_markdown(),
            "report.csv": for_excel(self.to_csv()),
            "report.tex": self.to_latex(),
            "table.tex": "% Needs \\usepackage{booktabs}\n" + latex_tabular(self._main[0]),
        }
        files |= {f"{name}.png": png for name, png in self._pngs.items()}
        if predictions := _joined_predictions(self._summary):
            files["predictions.csv"] = for_excel(predictions)
        write_json(out / "report.json", self.to_json())
        for name, content in files.items():
            write_atomically(out / name, content)
        for name in "predictions.csv", *(f"{plot}.png" for plot in PLOTS):
            if name not in files and folder is None:
                (out / name).unlink(missing_ok=True)  # an earlier report's
        return out / "report.html"

    @functools.cached_property
    def _pngs(self) -> dict[str, bytes]:
        pngs = {name: try_drawing(f"{name}.png", functools.partial(self._draw, name), dpi=130) for name in PLOTS}
        return {name: png for name, png in pngs.items() if png is not None}

    def _draw(self, name: str) -> "Figure | None":
        from rpe_jax.study.reporting import plots

        return plots.draw(name, self._summary)

    def _repr_html_(self) -> str:
        return f"<p>{html_text(str(self))}</p>" + "".join(map(html_table, self._main))


def _joined_predictions(summary: StudySummary) -> str:
    """Return all runs' `predictions.csv` as one table, with the variants' labels."""
    header = None
    parts = []
    for variant in summary.variants:
        for run in variant.pooled.finished.values():
            path = summary.study.path / run.path / "predictions.csv"
            if not path.exists() and not path.with_name("jackknife.json").exists():  # an older run, as the report says
                continue
            try:
                with reading(path), path.open(encoding="utf-8-sig", newline="") as file:
                    columns, *lines = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
                    column = columns.index("variant")
                    if columns != (header or columns) or {len(line) for line in lines} != {len(columns)}:
                        raise ValueError("its columns are not those of the other runs")
            except (UsageError, csv.Error) as error:
                logger.warning("The report's predictions.csv lacks the run %s. %s", run.path, error)
                continue
            header = columns
            labelled = ([*line[:column], variant.label, *line[column + 1 :]] for line in lines)
            parts.append(csv_lines(map(_whole_if_possible, line) for line in labelled))
    return "" if header is None else "".join([csv_lines([header]), *parts])


def _whole_if_possible(cell: str | float) -> str | float:
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#!@]|:(?=//|\w+:)|(?<=www)\.", r"\\\g<0>", printable(text))
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", escaped.strip())  # or a paragraph would become a list


def markdown_table(table: ReportTable) -> str:
    def line(cells: tuple[str, ...]) -> str:
        # Brackets around two numbers are no link, and read better without backslashes.
        texts = (cell if re.fullmatch(r"\[[-+\d., ]+]", cell) else markdown_text(cell) for cell in cells)
        return f"| {' | '.join(texts)} |"

    rule = "|" + "".join("--:|" if side == "r" else "---|" for side in table.align)
    lines = [f"## {markdown_text(table.title)}", "", line(table.headers), rule, *map(line, table.rows)]
    return "\n".join(lines + ["", markdown_text(table.note)] * bool(table.note)) + "\n"


_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # after a line break, these two would be read as its options
    "*": "{*}",
    "-": "-{}",
    "\N{EN DASH}": "--{}",
    "\N{EM DASH}": "---{}",
    "\N{MICRO SIGN}": r"$\mu$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'{}",
    "±": r"$\pm$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "°": r"$^\circ$",
    "²": "$^2$",
}
_LATEX |= {c: f"\\{name}{{}}" for c, name in zip("ßæÆœŒøØłŁ", ["ss", "ae", "AE", "oe", "OE", *"oOlL"], strict=True)}
_LATEX |= {
    c: "$\\" + unicodedata.name(c).split()[-1].lower().replace("lamda", "lambda") + "$"
    for c in map(chr, range(0x3B1, 0x3CA))
    if c not in "\N{GREEK SMALL LETTER OMICRON}\N{GREEK SMALL LETTER FINAL SIGMA}"
}
_LATEX |= {c: "$\\" + _LATEX[c.lower()][2:].capitalize() for c in "ΓΔΘΛΞΠΣΦΨΩ"}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_LONGEST_CELL = 60  # a column with longer text is wrapped
_ROWS_A_PAGE = 40
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\setlength{\parindent}{0pt}\setlength{\parskip}{1ex}
\begin{document}"""


def latex_text(text: str) -> str:
    """Text that every engine compiles. A character that pdfLaTeX cannot set appears there as its code point."""
    return "".join(map(_latex_character, unicodedata.normalize("NFC", printable(text))))


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    base, *marks = unicodedata.normalize("NFD", character)
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return rf"{{\ifdefined\Umathchar{{{character}}}\else[U+{ord(character):04X}]\fi}}"


def latex_tabular(table: ReportTable) -> str:
    """A `tabular` that needs only the booktabs package."""

    def line(cells: tuple[str, ...]) -> str:
        texts = map(latex_text, cells)
        sides = zip(texts, table.align, strict=True)
        return " & ".join(t.replace("-{}", "$-$") if side == "r" and "e-" not in t else t for t, side in sides) + r" \\"

    columns = "".join(
        "p{9cm}" if any(len(row[index]) > _LONGEST_CELL for row in table.rows) else side
        for index, side in enumerate(table.align)
    )
    body = [r"\toprule", line(table.headers), r"\midrule", *map(line, table.rows), r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}"]) + "\n"


def latex_table(table: ReportTable) -> str:
    """A subsection with the table, in parts that fit a page, and its note."""
    lines = ["", rf"\subsection*{{{latex_text(table.title)}}}"]
    for start in range(0, len(table.rows), _ROWS_A_PAGE):
        part = latex_tabular(table._replace(rows=table.rows[start : start + _ROWS_A_PAGE]))
        lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%", part.rstrip() + "}", ""]
    if table.note:
        lines.append(rf"{{\small {latex_text(table.note)}\par}}")
    return "\n".join(lines)


_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2127; background: #fff; margin: 0; }
main { max-width: 72rem; margin: 0 auto; padding: 1rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin-bottom: .4rem; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .5rem; }
.lead { font-size: 1.2rem; margin: 0; padding: .7rem 1rem; background: #f1f4f8; border-left: 4px solid #1c2127; }
.note { color: #4d5660; font-size: .87rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .6rem; text-align: left; vertical-align: top; border-bottom: 1px solid #dde1e6; }
th { border-bottom: 2px solid #1c2127; white-space: nowrap; }
.l { min-width: 7.5rem; }
.r { text-align: right; white-space: nowrap; }
img { display: block; max-width: 100%; margin: 1.8rem auto 0; }
@media (max-width: 44rem) {
  thead, td:empty { display: none; }
  tr { display: block; padding: .4rem 0; border-bottom: 1px solid #dde1e6; }
  td { display: flex; justify-content: space-between; gap: 1rem; padding: .1rem 0; border: 0; text-align: right; }
  td:first-child { font-weight: 600; }
  td::before { content: attr(data-heading); flex: none; max-width: 45%; text-align: left; color: #4d5660; }
}
"""
PLOTS = {
    "forest": "Forest plot of each variant's difference from the baseline, with its 95% interval",
    "curves": "Training loss, validation loss and validation score against the step",
    "time": "Test score against training time and inference time",
    "sparsity": "Paired difference from the baseline against the share f of S that is learned",
    "contexts": "Test score against the context, and loss against the position in it",
}


def html_text(text: str) -> str:
    return html.escape(printable(text))


def html_table(table: ReportTable) -> str:
    def line(cells: tuple[str, ...], tag: str) -> str:
        parts = []
        for cell, side, heading in zip(cells, table.align, table.headers, strict=True):
            parts.append(f'<{tag} class="{side}" data-heading="{html_text(heading)}">{html_text(cell)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    body = "\n".join(line(row, "td") for row in table.rows)
    return (
        f'<h2>{html_text(table.title)}</h2>\n<div class="scroll"><table>\n<thead>{line(table.headers, "th")}</thead>\n'
        f"<tbody>\n{body}\n</tbody></table></div>\n"
        + (f'<p class="note">{html_text(table.note)}</p>\n' if table.note else "")
    )


def html_image(description: str, png: bytes) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<div class="scroll"><img alt="{html_text(description)}" src="{source}"></div>\n'
