"""bagjit.optim.Combined has the bits of its optimizers stepped apart."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import TESTS, assert_same
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import bagjit
from bagjit.optim import Combined, split_parameters

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BATCHES = torch.randint(40, (8, 4, 3), generator=torch.Generator().manual_seed(1))


class Model(torch.nn.Module):
    def __init__(self, dynamic=True):
        super().__init__()
        torch.manual_seed(2)
        self.head = torch.nn.Linear(8, 1)
        self.films = bagjit.nn.EmbeddingBag(40, 8)
        self.users = (bagjit.nn.DynamicEmbeddingBag if dynamic else torch.nn.EmbeddingBag)(
            14 if dynamic else 40, 8
        )

    def forward(self, ids):
        return {"loss": (self.head(self.films(ids) * self.users(ids)) - 1).square().mean()}


def parts(model):
    tables, rest = split_parameters(model)
    groups = [{"params": [each]} for each in rest]
    return [torch.optim.AdamW(groups, lr=0.03), bagjit.optim.PartialRowwiseAdam(tables, lr=0.1)]


def warm_up(optimizer):
    return LambdaLR(optimizer, lambda step: step / 8)


def train(model, optimizers, batches, schedules=(), scaler=None, max_norm=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for ids in batches:
        for each in optimizers:
            each.zero_grad()
        scaler.scale(model(ids)["loss"]).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        for each in optimizers:
            scaler.step(each)
        scaler.update()
        for each in schedules:
            each.step()
    return model


def trained_apart(scheduled=False, **options):
    model = Model()
    optimizers = parts(model)
    schedules = [warm_up(each) for each in optimizers if scheduled]
    return train(model, optimizers, BATCHES, schedules, **options).state_dict()


def combined():
    model = Model()
    return model, Combined(*parts(model))


def test_split_parameters():
    model = Model(dynamic=False)
    model.output = torch.nn.Linear(8, 40, bias=False)
    model.output.weight = model.users.weight
    tables, rest = split_parameters(model)
    assert list(map(id, tables)) == [id(model.films.weight), id(model.users.weight)]
    assert list(map(id, rest)) == list(map(id, model.head.parameters()))


def test_with_a_scheduler_and_a_scaler():
    model, optimizer = combined()
    train(model, [optimizer], BATCHES, [warm_up(optimizer)], torch.amp.GradScaler("cpu"))
    assert_same(model.state_dict(), trained_apart(True, scaler=torch.amp.GradScaler("cpu")))


def test_an_overflow_in_one_part_skips_all():
    model, optimizer = combined()
    before, scaler = copy.deepcopy(model.films.weight), torch.amp.GradScaler("cpu")
    scaler.scale(model(BATCHES[0])["loss"]).backward()
    model.head.bias.grad.fill_(torch.inf)
    scaler.step(optimizer)
    assert_same(model.films.weight, before)


def test_the_closure_and_the_hooks_run_once():
    model, optimizer = combined()
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    for ids in BATCHES:

        def closure(ids=ids):
            optimizer.zero_grad()
            model(ids)["loss"].backward()
            calls.append("closure")
            return 7

        assert optimizer.step(closure) == 7
    assert calls == ["hook", "closure"] * len(BATCHES)
    assert_same(model.state_dict(), trained_apart())


def by_state_dict(model, optimizer, folder):
    torch.save([model.state_dict(), optimizer.state_dict()], folder / "state.pt")
    fresh = combined()
    for each, state in zip(fresh, torch.load(folder / "state.pt"), strict=True):
        each.load_state_dict(state)
    return fresh


def by_pickle(model, optimizer, folder):
    return pickle.loads(pickle.dumps((model, optimizer)))


def by_deepcopy(model, optimizer, folder):
    return copy.deepcopy((model, optimizer))


def in_place(model, optimizer, folder):
    optimizer.zero_grad()
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    fresh = combined()
    state = dict(zip("mo", get_state_dict(*fresh), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*fresh, model_state_dict=state["m"], optim_state_dict=state["o"])
    return fresh


def by_our_checkpoint(model, optimizer, folder):
    bagjit.distributed.save(folder, model, optimizer)
    fresh = combined()
    bagjit.distributed.load(folder, *fresh)
    return fresh


@pytest.mark.parametrize(
    "resume", [by_state_dict, by_pickle, by_deepcopy, in_place, by_our_checkpoint]
)
def test_resuming(resume, tmp_path):
    model, optimizer = combined()
    train(model, [optimizer], BATCHES[:3])
    model, optimizer = resume(model, optimizer, tmp_path)
    assert_same(train(model, [optimizer], BATCHES[3:]).state_dict(), trained_apart())


def test_the_stored_state_resumes():
    model, optimizer = combined()
    stored = torch.load(TESTS / "fixtures/combined_v1.pt")
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    train(model, [optimizer], BATCHES[3:])
    torch.testing.assert_close(model.state_dict(), stored["trained"])


def test_a_refused_load_changes_no_part():
    model, optimizer = combined()
    train(model, [optimizer], BATCHES[:1])
    saved = copy.deepcopy(optimizer.state_dict())
    train(model, [optimizer], BATCHES[1:3])
    with pytest.raises(ValueError, match="in the same order"):
        Combined(*reversed(parts(model))).load_state_dict(saved)
    saved["param_groups"][-1]["rule"] = "lamb"
    with pytest.raises(ValueError, match="saved by 'lamb'"):
        optimizer.load_state_dict(saved)
    assert_same(train(model, [optimizer], BATCHES[3:]).state_dict(), trained_apart())


def test_a_refused_step_changes_no_part():
    model = Model()
    tables, rest = split_parameters(model)
    optimizer = Combined(torch.optim.SGD(rest), bagjit.optim.SGD(tables, max_grad_norm=1))
    (model(BATCHES[0])["loss"] * torch.nan).backward()
    with pytest.raises((ValueError, RuntimeError), match="norm"):
        optimizer.step()
    assert_same(model.head.weight, Model().head.weight)


def test_refusals():
    model, optimizer = combined()
    with pytest.raises(ValueError, match="optimizers 0 and 2 both hold"):
        Combined(optimizer, torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match="argument 0 is a list"):
        Combined(parts(model))
    with pytest.raises(ValueError, match="LBFGS"):
        Combined(torch.optim.LBFGS(model.parameters()))
    with pytest.raises(NotImplementedError, match=r"\.optimizers"):
        optimizer.add_param_group({"params": [torch.ones(1)]})
    tables, rest = split_parameters(model)
    with pytest.raises(ValueError, match="cycle_momentum"):
        OneCycleLR(Combined(torch.optim.Adam(rest), bagjit.optim.Adagrad(tables)), 0.1, 10)


@pytest.mark.slow
def test_a_resume_in_lightning(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, _):
            return self.model(BATCHES[self.global_step])["loss"]

        def configure_optimizers(self):
            optimizer = Combined(*parts(self.model))
            return [optimizer], [{"scheduler": warm_up(optimizer), "interval": "step"}]

    def fit(epochs, **options):
        task = Task()
        trainer = lightning.Trainer(
            max_epochs=epochs, logger=False, enable_checkpointing=False, gradient_clip_val=0.5
        )
        trainer.fit(task, torch.utils.data.DataLoader(range(4)), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return task.model

    fit(1)
    resumed = fit(2, ckpt_path=tmp_path / "last.ckpt")
    assert_same(resumed.state_dict(), trained_apart(True, max_norm=0.5))


@pytest.mark.slow
def test_a_resume_in_hugging_faces_trainer(tmp_path):
    import transformers

    def fit(resumed):
        model, optimizer = combined()
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=len(BATCHES),
            save_steps=3,
            per_device_train_batch_size=4,
            train_sampling_strategy="sequential",
            max_grad_norm=0.5,
            use_cpu=True,
        )
        samples = [{"ids": ids} for ids in BATCHES.flatten(0, 1)]
        optimizers = optimizer, warm_up(optimizer)
        trainer = transformers.Trainer(model, arguments, None, samples, optimizers=optimizers)
        trainer.train(resumed)
        return model

    expected = trained_apart(True, max_norm=0.5)
    assert_same(fit(None).state_dict(), expected)
    assert_same(fit(str(tmp_path / "checkpoint-3")).state_dict(), expected)
