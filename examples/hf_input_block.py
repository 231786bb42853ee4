"""Swaps the input block of a Hugging Face model for bagjit's fused one, and compares the two.

    python examples/hf_input_block.py distilbert/distilgpt2 --text "Any sentence at all."

It knows the families of BERT, DistilBERT and GPT-2, and needs `transformers`.
"""

import argparse
import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import bagjit

TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife."
)  # Jane Austen, Pride and Prejudice


def modules_of(model: Any) -> dict[str, Any]:
    """The arguments of `bagjit.nn.InputBlock`, taken from a base model."""
    family = model.config.model_type
    if family == "gpt2":
        return {"tokens": model.wte, "positions": model.wpe}
    if family not in ("bert", "distilbert"):
        raise SystemExit(f"the model is a {family}: must be a bert, a distilbert or a gpt2")
    return {
        "tokens": model.embeddings.word_embeddings,
        "positions": model.embeddings.position_embeddings,
        "segments": getattr(model.embeddings, "token_type_embeddings", None),
        "norm": model.embeddings.LayerNorm,
    }


def swap_input_block(model: Any) -> Any:
    """The block holds the model's own modules, so parameters and tied weights stay as they are."""
    block = bagjit.nn.InputBlock(**modules_of(model))
    (_swap_gpt2 if model.config.model_type == "gpt2" else _swap_bert)(model, block)
    return model


def _swap_bert(model: Any, block: bagjit.nn.InputBlock) -> None:
    def forward(
        input_ids: Tensor,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **unused: object,
    ) -> Tensor:
        if inputs_embeds is not None:
            raise ValueError("the fused block needs input_ids, not inputs_embeds")
        return model.embeddings.dropout(block(input_ids, position_ids, token_type_ids))

    model.embeddings.forward = forward


def _swap_gpt2(model: Any, block: bagjit.nn.InputBlock) -> None:
    """GPT-2 adds its positions inline, so the block's sum goes in as `inputs_embeds`."""

    def embed(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        input_ids = args[0] if args else kwargs.pop("input_ids")
        position_ids = kwargs.get("position_ids")
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if position_ids is None and cache is not None:
            position_ids = cache.get_seq_length() + torch.arange(input_ids.shape[-1])
        return (), kwargs | {"inputs_embeds": block(input_ids, position_ids)}

    model.register_forward_pre_hook(embed, with_kwargs=True)
    block.positions = copy.copy(model.wpe)  # the same weight, out of reach of the next line
    model.wpe.forward = lambda position_ids: model.wpe.weight.new_zeros(())


def bf16_block_errors(model: Any, input_ids: Tensor) -> dict[str, Tensor]:
    """How far each input block in bf16 lands from fp64 arithmetic on the same bf16 weights."""
    block = copy.deepcopy(bagjit.nn.InputBlock(**modules_of(model))).bfloat16()

    def unfused(block: Any) -> Tensor:
        total = block.tokens(input_ids) + block.positions(torch.arange(input_ids.shape[-1]))
        if block.segments is not None:
            total = total + block.segments.weight[0]
        return total if block.norm is None else block.norm(total)

    outputs = {"PyTorch": unfused(block), "bagjit": block(input_ids)}
    exact = unfused(block.double())
    return {name: (output.double() - exact).abs() for name, output in outputs.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--text", default=TEXT)
    arguments = parser.parse_args()

    model = AutoModel.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    inputs = tokenizer(arguments.text, return_tensors="pt", truncation=True)
    if inputs.input_ids.numel() == 0:
        parser.error("--text has no tokens")

    errors = bf16_block_errors(model, inputs.input_ids)
    before = model(**inputs).last_hidden_state
    after = bagjit.convert(swap_input_block(model))(**inputs).last_hidden_state

    print(f"{arguments.model}, {inputs.input_ids.numel()} tokens")
    print(
        f"fp32, whole model: the outputs differ by at most {(after - before).abs().max():.2e}, "
        f"and reach {before.abs().max():.3g}"
    )
    print("bf16, input block, error against fp64:")
    for name, error in errors.items():
        print(f"  {name:8} largest {error.max():.2e}  mean {error.mean():.2e}")


if __name__ == "__main__":
    main()
