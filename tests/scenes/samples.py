"""Generated RGB-D images with masks, and volumes."""

import json

import numpy as np
from PIL import Image

from tests.releases.stored import printed

NAMES = ("wall", "box", "ball")
COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 64]])
SMALL = "--embed-dim 12 --num-heads 1 --depth 1 --mlp-ratio 1 --batch-size 8 --optimizer adamw"


def run(command):
    return json.loads(printed(f"{command} --json"))


def rooms(count, size=(8, 12), seed=0):
    """A wall with two rectangles before it. Colour and depth both tell the class, and depth has holes."""
    rng = np.random.default_rng(seed)
    masks = np.zeros((count, *size), np.int8)
    for mask in masks:
        for index in 1, 2:
            top, left = rng.integers(0, np.array(size) - 3)
            mask[top : top + 4, left : left + 4] = index
    images = (COLOURS[masks] + rng.integers(0, 60, (*masks.shape, 3))).astype(np.uint8)
    depth = (4000 - 1000 * masks.astype(int) + rng.integers(0, 300, masks.shape)).astype(np.uint16)
    depth[rng.random(masks.shape) < 0.1] = 0
    masks[:, 0] = -1
    return {"images": images, "depth": depth, "labels": masks, "class_names": np.array(NAMES)}


def as_indices(mask):
    return Image.fromarray(mask.astype(np.uint8))


def write_rooms(folder, arrays, mask_file=as_indices, classes="wall\nbox\nball", mask_name="{}.png"):
    for kind in "images", "depth", "masks":
        (folder / kind).mkdir(parents=True)
    for index, (image, depth, mask) in enumerate(zip(*map(arrays.get, ("images", "depth", "labels")), strict=True)):
        Image.fromarray(image).save(folder / f"images/{index:03}.png")
        Image.fromarray(depth).save(folder / f"depth/{index:03}.png")
        mask_file(mask).save(folder / "masks" / mask_name.format(f"{index:03}"))
    if classes:
        (folder / "classes.txt").write_text(classes, "utf-8")
    return folder


def tubes(count, size=(4, 8, 8), seed=0):
    """Two bright blocks, of which the brighter comes before or after the other along the first axis alone."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    volumes = rng.integers(0, 20, (count, *size), np.uint8)
    for volume, label in zip(volumes, labels, strict=True):
        slices = np.sort(rng.choice(size[0], 2, replace=False))[:: 1 - 2 * label]
        row, column = 4 * rng.integers(0, np.array(size[1:]) // 4)
        for index, level in zip(slices, (120, 250), strict=True):
            volume[index, row : row + 4, column : column + 4] = level
    return {"images": volumes, "labels": labels}
