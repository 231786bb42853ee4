"""Whole objects that a release pickled still load, and do what they did there."""

import copy
import io
import pickle
import re

import pickled
import pickled_v0_3_0
import pytest
import torch
from pickled import load
from support import operators_run_by
from torch.testing import assert_close

import bagjit


def saved_again(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture(params=[lambda value: value, saved_again, copy.deepcopy], ids=["", "again", "copy"])
def then(request):
    return request.param


def test_every_module(then):
    model = then(load("model"))
    assert_close(pickled.outputs(model), load("expected")["model"])
    for module in (module for group in model.values() for module in group):
        assert type(module).forward.__module__.startswith("bagjit.")
        assert repr(module)
    assert [module.note for module in model["subclassed"][:2]] == ["a bag", "an embedding"]
    assert model["rest"][0].tables[0] is model["quantized"][1]


def test_a_loaded_model_runs_our_kernels_and_its_state_fits_a_new_one():
    old, new = load("model"), pickled.every_module()
    assert operators_run_by(lambda: pickled.call(old["subclassed"][0]))
    new.load_state_dict(old.state_dict())
    assert_close(pickled.outputs(new), load("expected")["model"])


@pytest.mark.parametrize("package", ["nn", "optim", "serving", "distributed"])
def test_a_new_pickle_names_a_public_class_by_its_public_module(package):
    module = getattr(bagjit, package)
    classes = [own for name in module.__all__ if isinstance(own := getattr(module, name), type)]
    assert classes
    for cls in classes:
        assert pickle.dumps(cls, 0).startswith(f"cbagjit.{package}\n{cls.__name__}\n".encode())


def test_every_optimizer_alone(then):
    optimizers = then(load("optimizers"))
    for name in pickled.OPTIMIZERS:
        assert type(optimizers[name]) is getattr(bagjit.optim, name)
        assert_close(pickled.step(optimizers[name]), load("expected")["optimizers"][name])


def test_every_optimizer_with_its_model(then):
    pairs = then(load("together"))
    for name in pickled.OPTIMIZERS:
        assert_close(pickled.step(*pairs[name]), load("expected")["together"][name])


def test_what_0_3_0_added(then):
    saved = then(torch.load(pickled_v0_3_0.FILE, weights_only=False))
    for expected in saved["expected"]:
        assert_close(pickled_v0_3_0.step(*saved["trainer"]), expected)
    pooled, sequences = pickled_v0_3_0.serve(saved["loaded"])
    assert (pooled.tolist(), sequences["history"].flatten().tolist()) == ([[12, 19]], [1, 2, 0])
    assert saved["loaded"].features()[1].keys == "ids"
    assert saved["loaded"].attachments["mlp"] == b"one"


def test_a_new_pickle_names_no_private_module_that_0_2_0_did_not():
    names = re.findall(rb"c(bagjit[.\w]*)\n", pickle.dumps(pickled_v0_3_0.objects(), 2))
    assert {name for name in names if b"._" in name} == {b"bagjit._ids._maps"}
