"""Quantizes a Hugging Face model's word table in each format, and shows how far its outputs move.

python examples/hf_quantize.py [MODEL] [--text FILE]
"""

import argparse
import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import bagjit

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FORMATS = [f"int{bits}{layout}" for bits in (8, 4, 2) for layout in ("", "_tbe")]
FORMATS += ["fp8_e4m3", "fp8_tbe", "fp8_e5m2"]
MOST_SENTENCES = 256


class Result(NamedTuple):
    table: Any  # what bagjit.quantize reports
    cosine: float  # between a sentence's vectors before and after, in the mean
    least_cosine: float


def load(name: str) -> tuple[Any, Any]:
    return AutoModel.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def sentence_vectors(model: Any, inputs: Any) -> Tensor:
    return (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1).double()


def compare(model: Any, tokenizer: Any, text: str, formats: Iterable[str]) -> dict[str, Result]:
    sentences = [each for each in re.split(r"(?<=[.!?])\s+|\n\s*\n", text) if each.strip()]
    if not sentences:
        raise SystemExit("the text has no sentence")
    inputs = tokenizer(
        sentences[:MOST_SENTENCES],
        padding=True,
        truncation=True,
        max_length=64,
        return_tensors="pt",
    )
    before = sentence_vectors(model, inputs)
    words = next(name for name, m in model.named_modules() if m is model.get_input_embeddings())
    results = {}
    for format in formats:
        reports: list[Any] = []
        quantized = bagjit.quantize(copy.deepcopy(model), {words: format}, report=reports.append)
        cosines = torch.cosine_similarity(before, sentence_vectors(quantized, inputs))
        results[format] = Result(reports[0], cosines.mean().item(), cosines.min().item())
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8-sig")
    results = compare(*load(arguments.model), text, FORMATS)
    print(f"The word table takes {results['int8'].table.bytes_before / 1e6:.1f} MB as floats.")
    print("format        MB  table's error  mean cosine  least cosine")
    for format, (table, mean, least) in results.items():
        size = table.bytes_after / 1e6
        print(f"{format:9} {size:6.1f} {table.relative_error:14.2%} {mean:12.6f} {least:13.6f}")


if __name__ == "__main__":
    main()
