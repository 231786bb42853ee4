"""Saves an int8 model, loads it on the meta device, and prints that load's peak memory.

python bench/python/quantized_load.py [HUGGING_FACE_MODEL]
"""

import argparse
import multiprocessing
import re
import tempfile
from pathlib import Path

import torch

import bagjit


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def build(name: str | None, pretrained: bool = False) -> torch.nn.Module:
    if name is None:
        model = torch.nn.Sequential(torch.nn.EmbeddingBag(2_000_000, 128), torch.nn.Linear(128, 1))
    else:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.from_pretrained(name)
        model = AutoModel.from_pretrained(name) if pretrained else AutoModel.from_config(config)
    return bagjit.quantize(model, "int8").eval()


@torch.no_grad()
def save(name: str | None, folder: Path) -> None:
    model, ids = build(name, pretrained=True), torch.randint(30_000, (4, 32))
    torch.save(model.state_dict() | dict(model.named_buffers()), folder / "model.pt")
    torch.save((ids, model(ids)[0]), folder / "outputs.pt")


@torch.no_grad()
def load(name: str | None, folder: Path) -> None:
    with torch.device("meta"):
        build(name)  # for its imports
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = status_bytes("VmRSS")
        empty = build(name)
    model = bagjit.load_quantized(empty, torch.load(folder / "model.pt", mmap=False))
    peak, size = status_bytes("VmHWM") - before, (folder / "model.pt").stat().st_size
    ids, outputs = torch.load(folder / "outputs.pt")
    assert torch.equal(model(ids)[0], outputs)
    print(f"file {size / 1e6:.1f} MB, peak {peak / 1e6:.1f} MB ({peak / size:.2f}x), equal outputs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as temporary:
        # In another process, so that the load cannot reuse what the save has freed.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(save, (name, Path(temporary)))
        load(name, Path(temporary))
