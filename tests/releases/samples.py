"""Generate the files on which a release's stored runs are trained."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file


def write_pictures(folder, count):
    """Write noisy pictures: cats are brighter at the top, and dogs on the left."""
    rng = np.random.default_rng(0)
    for label, bright in {"cat": np.s_[:4], "dog": np.s_[:, :4]}.items():
        (folder / label).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 3, (8, 8, 3), np.uint8) * 64
            pixels[bright] += 64
            Image.fromarray(pixels).save(folder / label / f"{number:02}.png")


def write_table(path, count):
    """Write series of events of unequal length, with Unix times, categories and decimal commas."""
    rng = np.random.default_rng(0)
    lines = ["id;time;kind;value;label"]
    for example in range(count):
        kinds = rng.permutation(["A", "B", *["other"] * rng.integers(0, 4)]).tolist()
        times = 1_700_000_000 + rng.integers(0, 10**8) + np.cumsum(rng.integers(1, 3, len(kinds))) / 8
        label = "früh" if kinds.index("A") < kinds.index("B") else "spät"
        for time, kind in zip(times, kinds, strict=True):
            lines.append(f"e{example};{time};{kind};{rng.integers(-9, 9) / 4};{label}")
    path.write_text("\n".join(lines).replace(".", ",") + "\n", "utf-8")


def write_backbone(folder, width=8):
    """Write a DINOv2 checkpoint with one block and random weights, in Transformers' format."""
    block = "encoder.layer.0"
    layers = {
        "embeddings.patch_embeddings.projection": (width, 3, 2, 2),
        f"{block}.norm1": (width,),
        f"{block}.attention.attention.query": (width, width),
        f"{block}.attention.attention.key": (width, width),
        f"{block}.attention.attention.value": (width, width),
        f"{block}.attention.output.dense": (width, width),
        f"{block}.norm2": (width,),
        f"{block}.mlp.fc1": (width, width),
        f"{block}.mlp.fc2": (width, width),
        "layernorm": (width,),
    }
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 10, width),
        f"{block}.layer_scale1.lambda1": (width,),
        f"{block}.layer_scale2.lambda1": (width,),
    }
    for name, shape in layers.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    config = {
        "model_type": "dinov2",
        "architectures": ["Dinov2Model"],
        "hidden_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "mlp_ratio": 1,
        "layer_norm_eps": 1e-6,
        "image_size": 6,
        "patch_size": 2,
    }
    processor = {
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.3, 0.4],
        "resample": 3,
        "do_center_crop": True,
        "size": {"shortest_edge": 8},
        "crop_size": {"height": 6, "width": 6},
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def write_text(path):
    """Write lines of words from a small vocabulary."""
    rng = np.random.default_rng(0)
    words = ["the", "cat", "sat", "on", "a", "mat", "für"]
    path.write_text("".join(" ".join(rng.choice(words, 6)) + "\n" for _ in range(40)), "utf-8")


# The files below are `untidy` in ways for which the rules of reading and splitting differ between releases.


def write_stays(path, count, *, untidy):
    """Write a long table in Windows-1252 and, beside it, its labels. Each patient has two stays."""
    rng = np.random.default_rng(0)
    lines = ["id,time,variable,value"]
    outcomes = ["id,patient_id,age,outcome"]
    for stay in range(count):
        died = stay // 2 % 2
        times = ["22:00", "23:00", "01:00"] if untidy else ["08:00", "09:30", "11:00"]
        for time in times:
            name = "PULSE" if untidy and stay % 7 == 0 else "pulse"
            lines.append(f"s{stay},{time},{name},{rng.normal(70 + 10 * died, 5):.1f}")
        lines.append(f"s{stay},{times[1]},°C,{900 if stay == 3 else rng.normal(37):.1f}")
        if untidy:
            lines.append(f"s{stay},{times[0]},outcome,{died}")
        outcomes.append(f"s{stay},p{stay // 2},{40 + stay // 2},{['lived', 'died'][died]}")
    path.write_text("\n".join(lines) + "\n", "cp1252")
    path.with_stem(f"{path.stem}-outcomes").write_text("\n".join(outcomes) + "\n")


def write_molecules(path, count, *, untidy):
    """Write frames of three atoms, and return a line of labels for each."""
    rng = np.random.default_rng(count)
    frames = []
    labels = []
    for frame in range(1, count + 1):
        points = rng.normal(size=(3, 3))
        frames += ["3", 'Lattice="9 0 0 0 9 0 0 0 9"' if untidy else "water"]
        for element, point in zip("OHS" if untidy and frame == 1 else "OHH", points, strict=True):
            frames.append(" ".join([element, *["0"] * (untidy and frame == 2), *map("{:.3f}".format, point)]))
        labels.append(f"{path.stem}:{frame},{np.linalg.norm(points[0] - points[1]):.3f}\n")
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(frames) + "\n")
    return "".join(labels)


def write_series(path, count, *, untidy):
    """Write a `.ts` file whose class b is higher."""
    rng = np.random.default_rng(count)
    lines = ["@classLabel true a b", "@data"]
    for series in range(count):
        values = ",".join(map("{:.2f}".format, rng.normal(series % 2, size=8)))
        label = "A" if untidy and series % 4 == 0 else "ab"[series % 2]
        lines.append(f"{values}{',' * untidy}:{label}")
    path.write_text("\n".join(lines) + "\n")


def write_scans(folder, count, *, untidy):
    """Write 12-bit pictures in 16-bit files. Untidy ones have a mask and a copy each."""
    rng = np.random.default_rng(0)
    for label, brightest in {"benign": 2000, "malignant": 4096}.items():
        (folder / label).mkdir(parents=True)
        for number in range(count):
            scan = Image.fromarray(rng.integers(0, brightest, (4, 4), np.uint16))
            scan.save(folder / label / f"{number}.png")
            if untidy:
                scan.save(folder / label / f"{number} copy.png")
                Image.fromarray(rng.random((4, 4)) > 0.5).save(folder / label / f"{number}_mask.png")


def write_tracks(path):
    """Write untidy tracks across the date line, with a counter of the rows and two spellings of each ship."""
    rng = np.random.default_rng(0)
    lines = ["counter,id,ship,latitude,longitude,speed,label"]
    for track in range(36):
        ship = f"{'sS'[track % 2]}{track // 2}"
        for longitude in 179.5, 179.9, -179.8:
            speed = 500 if len(lines) == 5 else rng.normal(10 + 3 * (track >= 18))
            place = f"{rng.normal():.2f},{longitude}"
            lines.append(f"{len(lines)},t{track},{ship},{place},{speed:.1f},{'ab'[track >= 18]}")
    path.write_text("\n".join(lines) + "\n")
