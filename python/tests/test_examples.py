import copy
import importlib
import re
import sys

import pytest
import torch
from support import ROOT, built, operators_run_by

import bagjit


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports an example, with the command line that its `main` will see."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def load(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return importlib.import_module(name)

    return load


def test_dlrm_learns_as_pytorch_does(example, capsys, tmp_path):
    example("dlrm", "--steps", 60, "--batch-size", 512, "--width", 16).main()
    before, after = map(float, re.findall(r"ms +([\d.]+)", capsys.readouterr().out))
    assert after < 0.62  # guessing gives 0.69
    assert after == pytest.approx(before, abs=0.005)
    assert (tmp_path / "dlrm.png").read_bytes().startswith(b"\x89PNG")


def test_two_towers_learn_as_in_pytorch_and_rank_alike_from_cpp(example, capsys, tmp_path):
    sizes = "--steps", 40, "--batch-size", 256, "--width", 16, "--negatives", 19
    example("two_tower", *sizes, "--ranker", built("examples/two_tower_ranker")).main()
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"ms +([\d.]+)", output))
    assert after < 2.9  # guessing gives 3.0
    assert after == pytest.approx(before, abs=0.005)
    python, cpp = (line.split() for line in re.findall(r"ranks +(.*)", output))
    assert python == cpp
    assert len(cpp) == 10
    assert (tmp_path / "two_tower.png").read_bytes().startswith(b"\x89PNG")


def test_torchrec_dlrm_reaches_the_same_loss(example, capsys, tmp_path):
    importlib.import_module("torchrec_cases")  # skips without TorchRec
    example("torchrec_dlrm", "--steps", 60, "--batch-size", 512, "--width", 16).main()
    before, after = map(float, re.findall(r"ms +([\d.]+)", capsys.readouterr().out))
    assert after < 0.62
    assert after == pytest.approx(before, abs=0.005)
    assert (tmp_path / "torchrec_dlrm.png").read_bytes().startswith(b"\x89PNG")


def test_a_running_server_follows_the_trainer(example, capsys):
    example("live_updates", "--epochs", 3, "--server", built("examples/model_server")).main()
    output = capsys.readouterr().out
    found = re.findall(r"version (\w+): best (\S+) .* at most (\S+) from Python", output)
    versions, best, differences = zip(*found, strict=True)
    assert len(set(versions)) == len(set(best)) == 3
    assert max(map(float, differences)) < 1e-5


HEADER = "userId,movieId,rating,timestamp\n"
RATINGS = "".join(f"{i % 3},{100 * (i % 7)},{1 + i % 5}.0,{i}\n" for i in range(20))


@pytest.mark.parametrize(
    "text",
    [
        HEADER + RATINGS,
        "\ufeff" + (HEADER + "\n" + RATINGS + ",,,\n").replace("\n", "\r\n"),
        (HEADER + RATINGS).replace(",", " , "),
    ],
)
def test_dlrm_reads_ratings_as_people_save_them(example, capsys, tmp_path, text):
    (tmp_path / "ratings.csv").write_text(text, encoding="utf-8")
    example("dlrm", "ratings.csv", "--steps", 1, "--batch-size", 4, "--plot", "plot.svg").main()
    assert "20 ratings of 7 films by 3 users" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RATINGS, "has no column userId"),
        (HEADER + RATINGS + "1,2,good,3\n", "line 22: the rating 'good' must be a number"),
        (HEADER, "has 0 ratings"),
    ],
)
def test_dlrm_names_the_fault_in_a_file(example, tmp_path, text, message):
    (tmp_path / "ratings.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        example("dlrm", "ratings.csv").main()


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "distilbert/distilbert-base-uncased"])
@torch.no_grad()
def test_real_language_models(example, capsys, name):
    hf = example("hf_input_block", name)
    try:
        model, tokenizer = (
            hf.AutoModel.from_pretrained(name),
            hf.AutoTokenizer.from_pretrained(name),
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    inputs = tokenizer((ROOT / "LICENSE").read_text(), return_tensors="pt", truncation=True)

    errors = hf.bf16_block_errors(model, inputs.input_ids)
    assert errors["bagjit"].max() <= errors["PyTorch"].max()
    assert errors["bagjit"].mean() <= errors["PyTorch"].mean()

    before = model(**inputs).last_hidden_state
    exact = copy.deepcopy(model).double()(**inputs).last_hidden_state
    after = bagjit.convert(hf.swap_input_block(model))(**inputs).last_hidden_state
    assert (after - exact).norm() <= 2 * (before - exact).norm()
    assert "bagjit::input_block" in operators_run_by(lambda: model(inputs.input_ids[:, :2]))

    hf.main()
    assert "error against fp64" in capsys.readouterr().out
