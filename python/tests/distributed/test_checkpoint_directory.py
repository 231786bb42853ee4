"""A save removes only what an earlier one wrote there, and one that fails leaves no trace."""

import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist

from bagjit.distributed import _storage, load, save

MODEL = torch.nn.Linear(2, 2)
FIRST = "checkpoint-00000001"


def tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def write(path, text="the user's"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def save_and_fail(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_storage._SavePlanner, "resolve_data", lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match="division by zero"):
            save(path, MODEL)


def moved_in(place, ours, elsewhere):
    (elsewhere / place.name).mkdir(parents=True)
    shutil.copy(ours / ".metadata", elsewhere / place.name)
    save(elsewhere, MODEL)
    max(elsewhere.iterdir()).rename(place)


# Each puts something at `place`, given the newest checkpoint and a path outside the directory.
USERS = {
    "a folder": lambda place, *_: write(place / "model.pt"),
    "an empty folder": lambda place, *_: place.mkdir(),
    "a file": lambda place, *_: write(place),
    "PyTorch's checkpoint": lambda place, *_: write(place / ".metadata"),
    "PyTorch's unfinished checkpoint": lambda place, *_: write(place / "__0_0.distcp"),
    "a copy": lambda place, ours, _: shutil.copytree(ours, place),
    "a link": lambda place, ours, other: place.symlink_to(shutil.copytree(ours, other)),
    "another directory's checkpoint": moved_in,
}


@pytest.mark.parametrize("kind", USERS)
def test_what_the_user_put_there_stays(tmp_path, kind):
    root = tmp_path / "run"
    save(root, MODEL)
    USERS[kind](root / "checkpoint-20261228", root / FIRST, tmp_path / "elsewhere")
    before = tree(tmp_path)
    save_and_fail(root)
    assert tree(tmp_path) == before
    for step in range(2):
        save(root, MODEL, extra=step)
        assert load(root, MODEL) == step
    users = {path: data for path, data in before.items() if FIRST not in path.parts}
    assert users.items() <= tree(tmp_path).items()
    assert len(os.listdir(root)) == 2


def test_files_that_the_user_added_to_a_checkpoint_stay(tmp_path):
    save(tmp_path, MODEL)
    write(tmp_path / FIRST / "tokenizer.json")
    save(tmp_path, MODEL)
    assert os.listdir(tmp_path / FIRST) == ["tokenizer.json"]


def test_a_copied_directory_keeps_the_checkpoint_that_it_came_with(tmp_path):
    save(tmp_path / "run", MODEL, extra="copied")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    save(tmp_path / "copy", MODEL, extra="new")
    assert [load(tmp_path / "copy" / name, MODEL) for name in (FIRST, "")] == ["copied", "new"]


def test_another_path_to_the_same_directory_is_the_same_place(tmp_path, monkeypatch):
    save(tmp_path / "run", MODEL)
    (tmp_path / "link").symlink_to("run")
    monkeypatch.chdir(tmp_path)
    save("link", MODEL)
    assert os.listdir("run") == ["checkpoint-00000002"]


@pytest.mark.parametrize("seed", range(3))
def test_saves_among_the_users_doings(tmp_path, seed):
    draw, root, users = random.Random(seed), tmp_path / "run", {}
    for step in range(8):
        save(root, MODEL, extra=step)
        assert load(root, MODEL) == step
        before = tree(root)
        assert users.items() <= before.items()
        (ours,) = (path for path in root.iterdir() if path not in users)
        place = root / f"checkpoint-{int(ours.name[-8:]) + draw.randrange(1, 4):08}"
        if not os.path.lexists(place):
            draw.choice([*USERS.values()])(place, ours, tmp_path / str(step))
        users |= {path: data for path, data in tree(root).items() if path not in before}


def test_a_failed_save_takes_back_the_directories_that_it_made(tmp_path):
    save_and_fail(tmp_path / "runs" / "first")
    assert tree(tmp_path) == {}


def save_to_different_paths(root):
    other = root / "other"
    if dist.get_rank() == 1:
        other.mkdir()
        write(other / FIRST / "__1_0.distcp")
    dist.barrier()
    before = tree(root)
    for path in other, root / "missing":
        with pytest.raises(RuntimeError, match="the ranks must share the path"):
            save(path if dist.get_rank() else root / "run", MODEL)
        dist.barrier()
        assert tree(root) == before
        dist.barrier()


def test_a_rank_with_another_path_writes_nothing_there(tmp_path):
    ranks.run(2, save_to_different_paths, tmp_path)


def remains_at(folder, version=1):
    """What a killed save leaves. This is the stored form of a receipt."""
    place = hashlib.sha256(bytes(folder.resolve())).hexdigest()
    write(folder / ".bagjit-receipt", json.dumps({"version": version, "place": place, "save": "0"}))
    write(folder / "__0_0.distcp", "half")
    return folder


def test_the_remains_of_killed_saves_go_before_a_save_needs_their_space(tmp_path, monkeypatch):
    save(tmp_path, MODEL)
    remains = remains_at(tmp_path / "checkpoint-00000002")
    seen, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (seen.append(remains.exists()), fsync(file)))
    save(tmp_path, MODEL)
    assert set(seen) == {False}
    assert os.listdir(tmp_path) == ["checkpoint-00000003"]


def test_a_later_releases_folder_stays(tmp_path):
    remains = remains_at(tmp_path / FIRST, version=2)
    save(tmp_path, MODEL)
    assert len(os.listdir(remains)) == 2


def test_what_cannot_be_removed_fails_no_save(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only")

    save(tmp_path, MODEL)
    monkeypatch.setattr(Path, "unlink", refuse)
    with pytest.warns(UserWarning, match="cannot remove"):
        save(tmp_path, MODEL, extra="saved")
    assert load(tmp_path, MODEL) == "saved"
