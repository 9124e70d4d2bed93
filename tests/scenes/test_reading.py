"""Masks, depth maps and volumes, as people save them."""

import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from rpe_jax._errors import UsageError
from rpe_jax.data import Dataset, load_dataset
from tests.scenes.samples import COLOURS, NAMES, as_indices, rooms, tubes, write_rooms

ROOMS = rooms(12)
WITH_VOID = np.vstack([COLOURS, [[224, 224, 192]]]).astype(np.uint8)


def segmentation(path, **options):
    return load_dataset(path, task="segmentation", **options)


def from_arrays(labels, **options):
    return Dataset.from_arrays(ROOMS["images"], labels, task="segmentation", **options)


def everything(data, field):
    """A field of all examples, in the order of the data."""
    joined = np.concatenate([np.asarray(getattr(split, field)) for split in (data.train, data.validation, data.test)])
    return joined[np.argsort(np.argsort(data._index.roles, kind="stable"))]


def with_palette(mask):
    image = as_indices(mask)
    image.putpalette(np.vstack([COLOURS, np.full((253, 3), 200, np.uint8)]).tobytes())
    return image


def in_colour(mask):
    return Image.fromarray(WITH_VOID[mask])


def with_own_palette(mask):
    """As an optimiser leaves it: the indices mean something else in each file."""
    order = np.random.default_rng(int(mask.argmax())).permutation(4)
    image = as_indices(order[mask])
    image.putpalette(WITH_VOID[np.argsort(order)].tobytes())
    return image


BY_COLOUR = "name,r,g,b\nwall,0,0,0\nbox,128,0,0\nball,0,128,64\nvoid,224,224,192\n"
BY_HEX = "\ufeff#000000;wall\r\n#800000;box\r\n#008040;ball\r\n"


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({}, {}),
        ({"mask_file": with_palette}, {}),
        ({"mask_file": lambda mask: as_indices(mask).convert("RGB")}, {}),
        ({"mask_file": lambda mask: Image.fromarray(mask.astype(np.uint16))}, {}),
        ({"mask_file": lambda mask: as_indices(mask + 1), "classes": "1: wall\n2 box\n3. ball"}, {"ignore_class": 0}),
        ({"mask_name": "{}_mask.tif"}, {}),
        ({"mask_file": lambda mask: as_indices(mask + 1), "classes": "1,wall\n2,box\n3,ball"}, {"ignore_class": 0}),
        ({"mask_file": in_colour, "classes": BY_COLOUR}, {"ignore_class": "void"}),
        ({"mask_file": lambda mask: in_colour(mask).convert("RGBA"), "classes": BY_COLOUR}, {"ignore_class": "Void"}),
        ({"mask_file": with_own_palette, "classes": BY_HEX}, {"ignore_class": "#E0E0C0"}),
    ],
)
def test_files_give_what_the_arrays_hold(saving, options, tmp_path):
    data = segmentation(write_rooms(tmp_path, ROOMS, **saving), resolution="8x12", **options)
    assert data.class_names == NAMES
    np.testing.assert_array_equal(everything(data, "labels"), ROOMS["labels"])
    np.testing.assert_array_equal(everything(data, "inputs")[..., :3], ROOMS["images"])
    np.testing.assert_array_equal(everything(data, "inputs")[..., 3], ROOMS["depth"])


def test_without_a_list_colours_name_the_classes_whatever_their_indices(tmp_path):
    data = segmentation(write_rooms(tmp_path, ROOMS, with_own_palette, classes=None), resolution="8x12")
    assert data.class_names == ("#000000", "#008040", "#800000", "#e0e0c0")
    np.testing.assert_array_equal(everything(data, "labels"), np.array([0, 2, 1, 3])[ROOMS["labels"]])


def test_resizing_blends_neither_classes_nor_holes(tmp_path):
    data = segmentation(write_rooms(tmp_path, ROOMS), resolution="16x24")
    np.testing.assert_array_equal(everything(data, "labels"), ROOMS["labels"].repeat(2, 1).repeat(2, 2))
    np.testing.assert_array_equal(everything(data, "inputs")[..., 3], ROOMS["depth"].repeat(2, 1).repeat(2, 2))


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}2017", "unpacked/{split}/{kind}"])
def test_splits_may_be_around_the_folders_or_inside_them(layout, tmp_path):
    for split, seed in ("train", 0), ("test", 1):
        written = write_rooms(tmp_path / "loose" / split, rooms(10 - 6 * seed, seed=seed), classes=None)
        for kind in "images", "masks", "depth":
            shutil.copytree(written / kind, tmp_path / "data" / layout.format(split=split, kind=kind))
    data = segmentation(tmp_path / "data", resolution="8x12")
    np.testing.assert_array_equal(data.test.labels, rooms(4, seed=1)["labels"])


@pytest.mark.parametrize("layout", ["{name}/{kind}", "{kind}/{name}"])
def test_images_with_depth_have_classes_too(layout, tmp_path):
    for seed, name in enumerate(("bedroom", "kitchen")):
        written = write_rooms(tmp_path / "loose" / name, rooms(6, seed=seed))
        for kind in "images", "depth":
            shutil.copytree(written / kind, tmp_path / "data" / layout.format(name=name, kind=kind))
    data = load_dataset(tmp_path / "data", resolution="8x12")
    assert data.class_names == ("bedroom", "kitchen")
    assert everything(data, "labels").tolist() == [0] * 6 + [1] * 6
    np.testing.assert_array_equal(everything(data, "inputs")[6:, ..., 3], rooms(6, seed=1)["depth"])


def upside_down(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.fromarray(ROOMS["images"][3]).save(path, exif=exif)


def replace(path, array):
    path.unlink()
    Image.fromarray(array).save(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: (at / "masks/003.png").unlink(), r"003.png has no mask of its name in .*masks"),
        (lambda at: (at / "depth/003.png").unlink(), r"003.png has no depth map of its name"),
        (lambda at: replace(at / "masks/003.png", np.zeros((8, 8), np.uint8)), r"masks/003.png has 8 x 8 .* 8 x 12"),
        (lambda at: replace(at / "depth/003.png", np.ones((4, 6), np.uint16)), r"depth/003.png has 4 x 6 pixels"),
        (lambda at: replace(at / "depth/003.png", np.ones((8, 12), np.uint8)), r"depth/003.png has 8 bits"),
        (lambda at: replace(at / "depth/003.png", ROOMS["images"][0]), r"depth/003.png .* several channels"),
        (lambda at: replace(at / "masks/003.png", np.full((8, 12), 7, np.uint8)), r"003.png has the value 7, which"),
        (lambda at: in_colour(ROOMS["labels"][0]).save(at / "masks/003.png"), r"003.png has the colour #008040"),
        (lambda at: as_indices(ROOMS["labels"][0]).save(at / "masks/003.png", "JPEG"), r"003.png .* JPEG"),
        (lambda at: (at / "masks/003.png").write_bytes(b""), r"masks/003.png cannot be read"),
        (lambda at: shutil.copy(at / "masks/003.png", at / "masks/003.bmp"), r"more than one mask"),
        (lambda at: upside_down(at / "images/003.png"), r"003.png has an EXIF rotation that its mask"),
        (lambda at: (at / "classes.txt").write_text("name,b,g,r\na,1.0,2.0,3.0\n"), "in the order red, green, blue"),
        (lambda at: shutil.rmtree(at / "masks"), r"has no folder masks/"),
        (lambda at: (at / "classes.txt").write_text("a,1\nb\n"), r"Class 2 of .*classes.txt"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(damage, message, tmp_path):
    segmentation(write_rooms(tmp_path, ROOMS))  # so that the cache has the sound files
    damage(tmp_path)
    with pytest.raises(UsageError, match=message):
        segmentation(tmp_path)


def test_blurred_edges_are_not_taken_for_classes(tmp_path):
    def blurred(mask):
        return as_indices(255 * (mask == 1).astype(np.uint8)).rotate(20, Image.Resampling.BILINEAR)

    with pytest.raises(UsageError, match="seem to be blurred"):
        segmentation(write_rooms(tmp_path, ROOMS, blurred, classes=None))


@pytest.mark.parametrize(
    ("values", "options", "names", "indices"),
    [
        ((0, 255, 255, 0), {}, ("0", "255"), (0, 1, 1, 0)),
        ((0, 255, 255, 0), {"class_names": ("no", "yes")}, ("no", "yes"), (0, 1, 1, 0)),
        ((0, 128, 255, 0), {}, ("0", "128", "255"), (0, 1, 2, 0)),
        ((0, 1, 1, 255), {}, ("0", "1"), (0, 1, 1, -1)),
        ((0, 1, 15, 255), {}, ("0", "1", "15"), (0, 1, 2, -1)),
        ((0, 1, 15, 255), {"ignore_class": "none"}, ("0", "1", "15", "255"), (0, 1, 2, 3)),
        ((0, 76, 150, 255), {"ignore_class": 255}, ("0", "76", "150"), (0, 1, 2, -1)),
        ((0, 1, 2, -100), {"ignore_class": 0}, ("1", "2"), (-1, 0, 1, -1)),
        ((0.0, 1.0, 2.0, np.nan), {}, ("0", "1", "2"), (0, 1, 2, -1)),
        ((False, True, True, False), {}, ("0", "1"), (0, 1, 1, 0)),
    ],
)
def test_which_values_are_classes(values, options, names, indices):
    data = from_arrays(np.array(values)[ROOMS["labels"]], **options)
    assert data.class_names == names
    np.testing.assert_array_equal(everything(data, "labels"), np.array(indices)[ROOMS["labels"]])


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.array([0, 76, 150, 255])[ROOMS["labels"]], {}, "leaves open whether 255 is a class"),
        ((ROOMS["labels"] > 0) * np.tile([1, 255], 6)[:, None, None], {}, "with 1 in some places and with 255"),
        (ROOMS["labels"][:, ::2], {}, r"masks of arrays must be numbers of the shape \(12, 8, 12\)"),
        (np.arange(12) % 2, {}, "one for each pixel"),
        (ROOMS["labels"] / 2, {}, "the value 0.5"),
        (ROOMS["labels"], {"class_names": ("a", "b")}, "Mask 0 of arrays has the value 2"),
        (ROOMS["labels"], {"ignore_class": "sky"}, "sky is no class"),
        (ROOMS["labels"], {"depth": ROOMS["depth"][:, :4]}, "depth of arrays must be numbers of the shape"),
        (ROOMS["labels"], {"depth": -1.0 * ROOMS["depth"]}, "Example 0 of arrays has the depth -"),
        (ROOMS["labels"], {"depth": np.full((12, 8, 12), np.inf)}, "has the depth inf"),
    ],
)
def test_bad_arrays_are_refused(labels, options, message):
    with pytest.raises(UsageError, match=message):
        from_arrays(labels, **options)


def test_holes_are_left_out_of_the_statistics_and_nan_is_one():
    depth = np.where(ROOMS["depth"] == 0, np.nan, ROOMS["depth"])
    data = from_arrays(ROOMS["labels"], depth=depth)
    assert data.fingerprint == from_arrays(ROOMS["labels"], depth=ROOMS["depth"]).fingerprint
    saturated = np.where(ROOMS["depth"] == 0, np.uint16(65535), ROOMS["depth"])
    assert data.fingerprint == from_arrays(ROOMS["labels"], depth=saturated).fingerprint
    trained = depth[data._index.roles == 0]
    np.testing.assert_allclose([data.mean[-1], data.std[-1]], [np.nanmean(trained), np.nanstd(trained)])


def test_masks_in_a_file_of_arrays_may_be_called_so(tmp_path):
    np.savez(tmp_path / "data.npz", images=ROOMS["images"], masks=ROOMS["labels"][..., None])
    np.testing.assert_array_equal(everything(segmentation(tmp_path / "data.npz"), "labels"), ROOMS["labels"])
    with pytest.raises(UsageError, match="add --task segmentation"):
        load_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("arrange", "options"),
    [(lambda x: x, {"volumes": True}), (lambda x: x[..., None], {}), (lambda x: x[:, None], {})],
)
def test_volumes_in_any_layout(arrange, options):
    arrays = tubes(12, (6, 8, 12))
    data = Dataset.from_arrays(arrange(arrays["images"]), arrays["labels"], **options)
    np.testing.assert_array_equal(everything(data, "inputs"), arrays["images"][..., None])


@pytest.mark.parametrize("size", [(8, 8, 8), (6, 8, 8), (8, 8, 6)])
def test_slices_are_not_taken_for_channels(size):
    with pytest.raises(UsageError, match="add --volumes"):
        Dataset.from_arrays(np.zeros((12, *size)), np.arange(12) % 2)


def test_channels_between_frames_and_rows_are_refused():
    with pytest.raises(UsageError, match="move it to the end"):
        Dataset.from_arrays(np.zeros((12, 4, 3, 8, 8)), np.arange(12) % 2)


def test_a_mask_without_an_image_is_named(tmp_path, caplog):
    shutil.copy(write_rooms(tmp_path, ROOMS) / "masks/003.png", tmp_path / "masks/003_mask_1.png")
    segmentation(tmp_path)
    assert "003_mask_1.png" in caplog.text
