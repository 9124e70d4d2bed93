"""Tiny stand-ins for the files, data sets and pretrained models that the manual's examples name."""

import re
from pathlib import Path

import numpy as np

from tests.data.files import write_cifar, write_mnist
from tests.data.samples import as_csv, clouds, events, write_molecules, write_pictures, write_stays, write_ts
from tests.data.text.samples import prose, write_tokenizer
from tests.pretrained.checkpoints import write_checkpoint
from tests.scenes.samples import rooms, tubes, write_rooms

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml))\n")  # a block that starts so is also saved as that file


def blocks(text, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


def write_stand_ins(folder):
    """A folder with a model's name is read in place of the Hub."""
    write_pictures(folder / "pets", {"cat": 10, "dog": 10}, (16, 16))
    write_rooms(folder / "rooms", rooms(20, (16, 16)))
    write_rooms(folder / "new-rooms", rooms(2, (16, 16), seed=1))
    np.savez(folder / "vessels.npz", **tubes(30))
    np.savez(folder / "new-vessels.npz", images=tubes(2, seed=1)["images"])
    (folder / "events.csv").write_text(as_csv(events(20)), "utf-8")
    points, labels = clouds(20)
    np.savez(folder / "clouds.npz", points=np.concatenate(points), lengths=list(map(len, points)), labels=labels)
    sizes = [np.ptp(cloud) for cloud in points]
    np.savez(folder / "sizes.npz", points=np.concatenate(points), lengths=list(map(len, points)), labels=sizes)
    write_stays(folder / "stays", folder / "outcomes.txt", 40)
    write_stays(folder / "new-stays", folder / "new-outcomes.txt", 8, seed=1)
    write_molecules(folder / "molecules", folder / "homo.csv", 20)
    write_molecules(folder / "new-molecules", folder / "new-homo.csv", 4, seed=1)
    for part, waves in zip(("TRAIN", "TEST"), np.random.default_rng(0).normal(size=(2, 20, 2, 12)), strict=True):
        write_ts(folder / f"Waves_{part}.ts", waves, ["calm", "rough"] * 10)
    (folder / "book.txt").write_text("ROMEO:\n" + prose(2000), "utf-8")
    (folder / "openai-community/gpt2").mkdir(parents=True)
    write_tokenizer(folder / "openai-community/gpt2/tokenizer.json")
    write_mnist(folder / "data/mnist")
    write_cifar(folder / "data/cifar10")
    for owner in ("google", "facebook"):
        (folder / owner).mkdir()
    write_checkpoint(folder / "google/vit-base-patch16-224", "vit")
    write_checkpoint(folder / "facebook/dinov2-small", "dinov2", head=False)
