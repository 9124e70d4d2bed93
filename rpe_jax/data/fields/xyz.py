"""Molecules in `.xyz` files. A token is an atom: its element is its features, and its position is in ångströms."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._text import format_list
from rpe_jax.data.images.files import ENDINGS as IMAGE_ENDINGS
from rpe_jax.data.options import TABLE_OPTIONS, DataOptions, label_names, require_effect
from rpe_jax.data.points.tokens import Tokens, require_lengths
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.files import ending_of, read_text, split_lines
from rpe_jax.data.readers.folders import count_endings, files_to_read, list_examples, roles_of_files, stem_of
from rpe_jax.data.readers.reader import Collection, Reader, parsed_once
from rpe_jax.data.schema import MoleculeSchema, Request, Schema, require_schema
from rpe_jax.data.tables.column import Places, text_array
from rpe_jax.data.tables.columns import require_one_purpose
from rpe_jax.data.tables.features import FeatureSources, infer_features, read_example_feature
from rpe_jax.data.tables.files import TABLE_ENDINGS, TEXT_ENDINGS
from rpe_jax.data.tables.labels import LabelTable, annotated, infer_subjects, require_columns
from rpe_jax.data.tables.table import Table

logger = logging.getLogger("rpe_jax")
_PERIODIC_TABLE = """
    H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr Rb Sr Y Zr Nb Mo
    Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl
    Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
"""
ELEMENTS = _PERIODIC_TABLE.split()
_NUMBERS = {symbol.lower(): number for number, symbol in enumerate(ELEMENTS, 1)} | {"d": 1, "t": 1}
_NUMBERS |= {str(number): number for number in _NUMBERS.values()}
_KEY_AND_VALUE = re.compile(r"""(?<![\w.-])([\w.-]++)\s*+=\s*+("[^"]*"|'[^']*'|\[[^=]*\]|\{[^=]*\}|\S+)""")
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dD](?=[+-]?\d+\b)")
_CELL_VECTOR = re.compile(r"\s*(vec[123]|tv)\s", re.IGNORECASE)
_ENDINGS = ("xyz", "extxyz")
_NAMES = "(molecule)"  # the column that names the molecules, in the table of their comments
_OTHER_DATA = {*TABLE_ENDINGS, *TEXT_ENDINGS, *IMAGE_ENDINGS}
_OF_TABLES_ONLY = {"sheet", "position_columns", "variable_column", "value_column", "date_order", "time_format"}
_OPTIONS = {*TABLE_OPTIONS, "xyz_properties", "ignore_cell"} - _OF_TABLES_ONLY


class Frame(NamedTuple):
    """One molecule: its atomic numbers, `[atoms, 3]` positions, and the `key=value` pairs of its comment."""

    numbers: np.ndarray
    positions: np.ndarray
    info: dict[str, str]


class _Atom(NamedTuple):
    number: int
    position: tuple[float, float, float]


class _Columns(NamedTuple):
    """Which word of an atom's line is its element, and which its first coordinate."""

    element: int = 0
    position: int = 1


def _parse_frames(file: Path, text: str, schema: Schema) -> Iterator[Frame]:
    """Yield each molecule: a line with the number of atoms, a comment, and a line for each atom.

    Other lines may follow it, as QM9's frequencies and SMILES do.
    """
    text = text.replace("*^", "e").replace("\N{MINUS SIGN}", "-")  # QM9 writes exponents as Mathematica does
    lines = split_lines(text.rstrip())
    start = next((index for index, line in enumerate(lines) if line.strip()), 0)
    if not _is_count(lines[start]):
        raise UsageError(
            f"{file}, line {start + 1}: an .xyz file starts with its number of atoms, not {lines[start][:40]!r}."
        )
    while start < len(lines):
        count = int(lines[start])
        end = start + 2 + count
        if end > len(lines):
            raise UsageError(
                f"{file} is cut off: line {start + 1} announces {count:,} atoms, but only "
                f"{max(0, len(lines) - start - 2):,} lines follow the comment."
            )
        following = next((index for index in range(end, len(lines)) if _is_count(lines[index])), len(lines))
        yield _parse_frame(file, lines[start:following], start + 1, schema)
        start = following


def _is_count(line: str) -> bool:
    return re.fullmatch(r"\s*[0-9]{1,9}\s*", line) is not None


def _parse_frame(file: Path, lines: list[str], first: int, schema: Schema) -> Frame:
    """Parse a frame's lines, of which the first is the file's line `first`."""
    count = int(lines[0])
    comment = lines[1]
    info = {key: value.strip("\"'") for key, value in _KEY_AND_VALUE.findall(comment)}
    declared = {key.lower(): value for key, value in info.items()}
    has_cell = re.search("[1-9]", declared.get("lattice", declared.get("cell", "")))
    repeats = re.search("[t1]", declared.get("pbc", "true").lower())
    is_periodic = (has_cell and repeats) or any(map(_CELL_VECTOR.match, lines[2:]))
    if is_periodic and not schema.options.ignore_cell and schema.revision > 1:
        raise UsageError(
            f"{file}, line {first}: the structure has a periodic cell, which the model cannot see, so crystals that "
            "differ in it would be one input. To use the atoms without it, add --ignore-cell."
        )
    properties = declared.get("properties", schema.options.xyz_properties)
    if schema.revision == 1 and "Properties=" not in comment:
        properties = None
    columns = _Columns() if properties is None else _declared_columns(properties, f"{file}, line {first + 1}", schema)

    atoms = []
    for number, line in enumerate(lines[2 : 2 + count], first + 2):
        atom = _parse_atom(line, columns)
        if atom is not None:
            atoms.append(atom)
        elif not _CELL_VECTOR.match(line):
            raise UsageError(
                f"{file}, line {number}: {line[:60]!r} is not an element and three coordinates. Is the file cut off, "
                f"or the count in line {first} too high?"
            )
    for number, line in enumerate(lines[2 + count :], first + 2 + count):
        if _parse_atom(line, columns) is not None:
            raise UsageError(f"{file}, line {number}: there are more atoms than the {count:,} of line {first}.")
    if properties is None and schema.revision > 1 and _may_start_later(lines[2 : 2 + count], atoms):
        leading = "species:S:1:charge:R:1"
        if [line.split()[0] for line in lines[2 : 2 + count]] == [str(index + 1) for index in range(count)]:
            leading = "index:I:1:Z:I:1"
        raise UsageError(
            f"{file}, line {first + 2}: in {lines[2].strip()[:60]!r}, the coordinates may be the first three numbers "
            f"or later ones. Name the columns, as with --xyz-properties {leading}:pos:R:3."
        )
    numbers = np.array([atom.number for atom in atoms], np.uint8)
    return Frame(numbers, np.array([atom.position for atom in atoms]).reshape(-1, 3), info)


def _declared_columns(properties: str, where: str, schema: Schema) -> _Columns:
    """The extended format lists the columns, as in species:S:1:pos:R:3."""
    starts = {}
    start = 0
    for name, width in re.findall(r"([^:]+):[sril]:([0-9]{1,3})", "".join(properties[:1000].lower().split())):
        starts[name] = start
        start += int(width)
    element = starts.get("species", starts.get("z", 0))
    if schema.revision == 1:
        return _Columns(element, starts.get("pos", 1))
    position = starts.get("pos", starts.get("positions"))
    if position is None:
        raise UsageError(f"{where}: the properties {properties[:60]!r} lack the coordinates, pos:R:3.")
    return _Columns(element, position)


def _parse_atom(line: str, columns: _Columns) -> _Atom | None:
    """An element is a symbol, perhaps numbered as C12 is, or an atomic number. Further columns are ignored."""
    words = line.split()
    try:
        name = words[columns.element].lower()
        x, y, z = map(_number, words[columns.position : columns.position + 3])
    except (IndexError, ValueError):
        return None
    number = _NUMBERS.get(name) or _NUMBERS.get(name.rstrip("0123456789"))
    if number is None or not math.isfinite(x + y + z):
        return None
    return _Atom(number, (x, y, z))


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return float(_FORTRAN_EXPONENT.sub("e", word))


def _may_start_later(lines: list[str], atoms: list[_Atom]) -> bool:
    """Tell whether the first of four or more numbers looks like an index, a flag, a nuclear charge or a mass."""
    rows = [line.split() for line in lines]
    if not atoms or not all(len(words) > 4 and re.fullmatch(r"[-+.\deEdD]*\d\.?", words[4]) for words in rows):
        return False
    is_whole = all(words[1].lstrip("+-").isdigit() for words in rows)
    return is_whole or all(atom.number <= atom.position[0] <= 2.7 * atom.number for atom in atoms)


class _Molecule(NamedTuple):
    name: str
    file: Path
    role: int | None
    frame: Frame


class XyzFiles(Reader):
    """An `.xyz` file, or a folder of them. The molecules of a file that has several are NAME:1, NAME:2 and so on."""

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        if not path.is_dir():
            return ending_of(path.name) in _ENDINGS
        endings = count_endings(path)
        molecules = sum(endings[ending] for ending in _ENDINGS)
        others = max((endings[ending] for ending in _OTHER_DATA), default=0)
        return molecules > 0 and 10 * molecules >= others  # each may have several logs or images beside it

    def infer(self, request: Request) -> MoleculeSchema:
        require_effect(request.options, _OPTIONS, ".xyz files")
        schema = request.schema(MoleculeSchema, coords=3)
        molecules = self._open(schema, labelled=True)
        names = [molecule.name for molecule in molecules]
        labels = self._labels(schema)
        schema = labels.choose_columns(schema, names)
        options = schema.options
        require_columns([labels.table], schema)
        require_one_purpose(labels.table, options)
        schema = dataclasses.replace(schema, label_features=options.feature_columns or ())
        sources = self._sources(schema, names, labelled=True)
        schema = infer_features(sources, infer_subjects(sources, schema), unused=())

        present = np.unique(np.concatenate([molecule.frame.numbers for molecule in molecules]))
        elements = tuple(ELEMENTS[number - 1] for number in present.tolist())
        columns = format_list(map(repr, label_names(options)))
        logger.info(f"{len(molecules):,} molecules of {format_list(elements, 20)}, with labels in {columns}.")
        schema = dataclasses.replace(schema, elements=elements, features=len(elements) + schema.features)
        return schema.resolved(position_unit=options.position_unit or 1.0)

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        schema = require_schema(schema, MoleculeSchema, self.path)
        options = schema.options
        molecules = self._open(schema, labelled=labelled)
        names = [molecule.name for molecule in molecules]
        lengths = np.array([len(molecule.frame.numbers) for molecule in molecules])
        require_lengths(lengths, lambda index: f"The molecule {names[index]!r} of {self.path}", options.max_tokens)
        what = f"The atoms of {self.path}"
        limits.require_token_memory(8 * int(lengths.sum()) * schema.features, what, "Use fewer molecules.")

        numbers = np.concatenate([molecule.frame.numbers for molecule in molecules])
        known = np.array([_NUMBERS[element.lower()] for element in schema.elements])
        unknown = [ELEMENTS[number - 1] for number in np.setdiff1d(numbers, known).tolist()]
        if unknown:
            logger.warning(
                f"{self.path} has elements that did not occur in training, which count as missing: "
                f"{format_list(unknown)}. Training had {format_list(schema.elements, 20)}."
            )
        features = [numbers[:, None] == known]
        if schema.label_features:
            rows = self._sources(schema, names, labelled=labelled).rows
            features += [read_example_feature(rows, name, schema).repeat(lengths, 0) for name in schema.label_features]
        positions = np.concatenate([molecule.frame.positions for molecule in molecules])
        tokens = Tokens.of(np.hstack(features, dtype=np.float64), list(positions.T), lengths)
        found = Collection(tokens, names=names, files=[str(molecule.file) for molecule in molecules])
        if not labelled:
            return found
        if molecules[0].role is not None:
            found = dataclasses.replace(found, roles=np.array([molecule.role for molecule in molecules]))
        return annotated(found, self._sources(schema, names, labelled=True), schema)

    @parsed_once
    def _labels(self, schema: MoleculeSchema) -> LabelTable:
        if schema.options.labels is None:
            return LabelTable(self._table_of_comments(self._open(schema, labelled=True)))
        return LabelTable.read(schema)

    @parsed_once
    def _sources(self, schema: MoleculeSchema, names: list[str], *, labelled: bool) -> FeatureSources:
        rows = self._labels(schema).rows_for(schema, names, str(self.path), report=labelled)
        return FeatureSources(rows, rows, schema)

    def _table_of_comments(self, molecules: list[_Molecule]) -> Table:
        """Return the `key=value` pairs of the molecules' comments, as a table of labels."""
        keys = dict.fromkeys(key for molecule in molecules for key in molecule.frame.info)
        keys = [key for key in keys if key.lower() not in ("properties", "pbc", "lattice", "cell")]
        if not keys:
            raise UsageError(
                f"The molecules in {self.path} need --labels: a table with a column of their files' names, and one of "
                "their labels. Or their comments need a label, as in energy=-7.5."
            )
        columns = [[molecule.frame.info.get(key, "") for molecule in molecules] for key in keys]
        names = [molecule.name for molecule in molecules]
        places = Places([f"The comment of {name!r}" for name in names], np.arange(len(names)), np.ones(len(names), int))
        cells = list(map(text_array, [names, *columns]))
        return Table(f"the comments of {self.path}", ",", [_NAMES, *keys], cells, places)

    @parsed_once
    def _open(self, schema: MoleculeSchema, *, labelled: bool) -> list[_Molecule]:
        if self.path.is_dir():
            files = list_examples(self.path, _ENDINGS, schema.options.labels or ())
            roles = roles_of_files(self.path, list(files.values()), schema) if labelled else None
        else:
            by_split = files_to_read(self.path, schema, labelled=labelled)
            files = {stem_of(file.name): file for file in by_split}
            roles = list(by_split.values())
        molecules = []
        for index, (name, file) in enumerate(files.items()):
            role = None if roles is None else roles[index]
            frames = list(_parse_frames(file, read_text(file, schema.options.text_encoding), schema))
            if len(frames) == 1:
                molecules.append(_Molecule(name, file, role, frames[0]))
            else:
                molecules += [_Molecule(f"{name}:{n}", file, role, frame) for n, frame in enumerate(frames, 1)]
        return molecules
