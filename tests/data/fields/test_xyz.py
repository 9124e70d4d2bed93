import numpy as np
import pytest

from rpe_jax import UsageError
from rpe_jax.data import data_to_predict, load_dataset
from tests.data.samples import as_csv, as_xyz, molecules, write_molecules
from tests.data.trained import read_raw, trained_on

WATER = "3\nwater\nO 0 0 0\nH 0.96 0 0\nH -0.24 0.93 0\n"


@pytest.fixture
def load(tmp_path):
    write_molecules(tmp_path / "molecules", tmp_path / "homo.csv", 20)

    def load(**options):
        return load_dataset(tmp_path / "molecules", labels=tmp_path / "homo.csv", **{"task": "regression"} | options)

    return load


def positions_of(tokens):
    return tokens.offsets + tokens.starts.repeat(tokens.lengths, axis=0)


@pytest.mark.parametrize("style", ["xyz", "extxyz"])
def test_the_atoms_are_those_that_ase_wrote(tmp_path, style):
    import ase.io

    rng = np.random.default_rng(0)
    frames = [
        ase.Atoms(numbers, rng.normal(size=(len(numbers), 3)))
        for numbers in np.split(rng.permutation(118) + 1, [1, 50])
    ]
    for frame in frames:
        frame.set_initial_charges(rng.normal(size=len(frame)))
    ase.io.write(tmp_path / "all.xyz", frames, format=style)
    (tmp_path / "labels.csv").write_text("name,label\nall:1,a\nall:2,b\nall:3,a\n")
    tokens = read_raw(tmp_path / "all.xyz", labels=tmp_path / "labels.csv").inputs
    assert tokens.lengths.tolist() == [1, 49, 68]
    np.testing.assert_array_equal(tokens.features, np.eye(118)[np.concatenate([each.numbers for each in frames]) - 1])
    np.testing.assert_allclose(positions_of(tokens), np.concatenate([each.positions for each in frames]), atol=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        WATER.replace("water", ""),
        WATER.replace("water", "2"),
        WATER.replace("water", "C 1 2 3"),
        WATER.replace("water", 'id,time,label \f "Å'),
        WATER.replace("\n", "\r\n").replace(" ", "\t") + "\n\n",
        WATER.replace("O", "8").replace("H 0", "h1 0"),
        WATER.replace("0.96", "9.6*^-1").replace(" 0\n", " 0 -0.5\n") + "1341.3 1341.3 1341.3 1562.6\nO O\n",
        "3\nProperties=mass:R:1:pos:R:3:species:S:1\n16 0 0 0 O\n1 0.96 0 0 H\n1 -0.24 0.93 0 H\n",
    ],
    ids=range(8),
)
def test_a_molecule_is_one_example_however_it_is_written(load, tmp_path, text):
    (tmp_path / "water.xyz").write_bytes(text.encode())
    (new,) = data_to_predict(trained_on(load()), tmp_path / "water.xyz")
    assert new.names == [{"file": str(tmp_path / "water.xyz"), "example": "water"}]
    assert new.split.inputs.tolist() == [[[0, 0, 0, 1], [1, 0, 0, 0], [1, 0, 0, 0]]]
    positions = new.split.positions[0]  # measured from the molecule's lowest corner
    np.testing.assert_allclose(positions, [[0.24, 0, 0], [1.2, 0, 0], [0, 0.93, 0]], atol=1e-7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WATER[:-15], "is cut off: line 1 announces 3 atoms, but only 2"),
        (WATER[:-5], "line 5: .* is not an element and three coordinates. Is the file cut off"),
        (WATER.replace("3\n", "2\n"), "line 5: there are more atoms than the 2 of line 1"),
        (WATER.replace("3\n", "999999999\n"), "is cut off"),
        (WATER.replace("O", "Qq"), "line 3: 'Qq 0 0 0' is not an element"),
        (WATER.replace("0.96", "nan"), "line 4: "),
        ("", "line 1: an .xyz file starts with its number of atoms"),
    ],
    ids=range(7),
)
def test_a_fault_is_named_with_its_file_and_line(load, tmp_path, text, message):
    (tmp_path / "molecules/mol0_3.xyz").write_text(text)
    with pytest.raises(UsageError, match=rf"mol0_3\.xyz,? {message}"):
        load()


def test_labels_name_files_or_stems_and_other_columns_are_features_only_if_asked(load, tmp_path):
    clean = load()
    rows = [line.split(",") for line in (tmp_path / "homo.csv").read_text().splitlines()[1:]]
    rows = [(f"molecules\\{name}.xyz", homo, float(homo) * 2, "ab"[int(name[-1]) % 2]) for name, homo in rows]
    (tmp_path / "homo.csv").write_text(as_csv(rows[::-1], ("file", "homo", "gap", "solvent")))
    assert load(label_column="homo").fingerprint == clean.fingerprint
    with pytest.raises(UsageError, match=r"look like measurements.*--task regression"):
        load(label_column="homo", task=None)

    data = load(label_column="homo", feature_columns=["gap", "solvent"])
    np.testing.assert_allclose(data.test.inputs[:, 0, 4], 2 * data.test.labels, rtol=1e-6)
    assert data.test.inputs[:, 0, 5:].sum(axis=1).tolist() == [1] * len(data.test)


def above_lowest(values):
    return values - values.min()


def test_atoms_may_have_targets_of_their_own(load, tmp_path):
    rows = [(name, x) for name, (_, positions) in molecules(20).items() for x in above_lowest(positions[:, 0])]
    (tmp_path / "homo.csv").write_text(as_csv(rows, ("molecule", "charge")))
    test = load(task="token-regression").test
    np.testing.assert_allclose(test.labels[test.mask], test.positions[test.mask][:, 0], atol=1e-6)
    (tmp_path / "homo.csv").write_text(as_csv(rows[1:], ("molecule", "charge")))
    with pytest.raises(UsageError, match=r"a row of .* for each token, but the example 'mol0_0'"):
        load(task="token-regression")


def test_an_unknown_element_counts_as_missing(load, tmp_path, caplog):
    run = trained_on(load())
    (tmp_path / "new.xyz").write_text(as_xyz(["Cl", "H"], np.eye(2, 3)))
    (new,) = data_to_predict(run, tmp_path / "new.xyz")
    assert new.split.inputs.tolist() == [[[0, 0, 0, 0], [1, 0, 0, 0]]]
    assert "did not occur in training, which count as missing: Cl" in caplog.text


SHAPE = np.array([[0.0, 0.1, 0.2], [0.0, 0.8, -0.5], [0.0, -0.8, -0.5]])


def read_water(tmp_path, line, comment="", after="", **options):
    """Return the positions in a file with this form of line, given the index, the element, its number and x y z."""
    atoms = zip((1, 2, 3), "OHH", (8, 1, 1), SHAPE, strict=True)
    lines = [line.format(*atom, " ".join(map("{:.4E}".format, place))) for *atom, place in atoms]
    (tmp_path / "water.xyz").write_text("\n".join(["3", f"gap=1 {comment}", *lines, after]))
    return read_raw(tmp_path / "water.xyz", task="regression", label_column="gap", **options).inputs.positions("zero")


@pytest.mark.parametrize(
    ("line", "comment"),
    [
        ("{1} {3} -0.4", ""),
        ("{1} {3} 0.1 0.2 0.3", ""),
        ("{1} 7 8 9 {3}", "properties=species:S:1:force:R:3:pos:R:3"),
        ("{1} 7 8 9 {3}", 'PROPERTIES = "Species:s:1:force:r:3:Pos:r:3"'),
        ("{0} {2} {3}", "Properties=id:I:1:Z:I:1:pos:R:3"),
        ("{1} {3}", 'Lattice="9 0 0 0 9 0 0 0 9" pbc="False False False"'),
    ],
)
def test_the_coordinates_are_the_declared_or_the_first_numbers(tmp_path, line, comment):
    np.testing.assert_allclose(read_water(tmp_path, line, comment), SHAPE, atol=1e-12)


def test_fortrans_exponents_are_read(tmp_path):
    read_water(tmp_path, "{1} {3}")
    path = tmp_path / "water.xyz"
    path.write_text(path.read_text().replace("E", "D"))
    np.testing.assert_allclose(read_raw(path, task="regression").inputs.positions("zero"), SHAPE, atol=1e-12)


@pytest.mark.parametrize(
    ("line", "properties"),
    [("{1} {2}.0 {3}", "species:S:1:q:R:1"), ("{1} 0 {3}", "species:S:1:fixed:I:1"), ("{0} {2} {3}", "id:I:1:Z:I:1")],
)
def test_numbers_before_the_coordinates_must_be_declared(tmp_path, line, properties):
    with pytest.raises(UsageError, match=r"line 3: .*--xyz-properties"):
        read_water(tmp_path, line)
    np.testing.assert_allclose(read_water(tmp_path, line, xyz_properties=f"{properties}:pos:R:3"), SHAPE, atol=1e-12)


@pytest.mark.parametrize(
    "cell",
    [
        {"comment": 'Lattice="9 0 0 0 9 0 0 0 9"'},
        {"comment": 'lattice = "9 0 0 0 9 0 0 0 9" pbc="F F T"'},
        {"after": "VEC1 9 0 0\nVEC2 0 9 0\n"},
    ],
)
def test_a_periodic_cell_is_refused_wherever_it_is_read(load, tmp_path, cell):
    with pytest.raises(UsageError, match=r"periodic cell.*--ignore-cell"):
        read_water(tmp_path, "{1} {3}", **cell)
    np.testing.assert_allclose(read_water(tmp_path, "{1} {3}", **cell, ignore_cell=True), SHAPE, atol=1e-12)
    with pytest.raises(UsageError, match="periodic cell"):
        data_to_predict(trained_on(load()), tmp_path / "water.xyz")


def test_molecules_may_lie_among_more_logs(load, tmp_path):
    clean = load()
    for file in list((tmp_path / "molecules").iterdir()):
        for ending in ".out", ".opt.out", ".txt":
            file.with_suffix(ending).write_text("SCF done\n")
    assert load().fingerprint == clean.fingerprint
