"""Training jobs that need torch alone. `tests.support.resuming` says how they are run."""

import random

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, Dataset

import trainer_hooks

ROWS = 60


def net(sparse=False):
    return nn.Sequential(nn.Embedding(ROWS, 4, sparse=sparse), nn.Dropout(0.2), nn.Linear(4, 3))


def loss_of(model, ids=None):
    return (model(torch.randint(ROWS, (8,)) if ids is None else ids) - 1).square().mean()


def fit(model, optimizer, ids=None):
    optimizer.zero_grad()
    loss_of(model, ids).backward()
    optimizer.step()


def adam_for(model):
    return optim.Adam(model.parameters(), lr=0.05)


class Counter:
    def __init__(self):
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Sampled:
    def __init__(self, rows=ROWS):
        self.rows, self.random = rows, random.Random(0)

    def draw(self):
        return torch.tensor(self.random.sample(range(self.rows), 4))

    def state_dict(self):
        return {"random": self.random.getstate()}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])


def with_optimizer(kind, run):
    model = net(sparse=kind is optim.SparseAdam)
    settings = {optim.SGD: {"momentum": 0.9, "dampening": 0.5}, optim.LBFGS: {"max_iter": 3}}
    chosen = {
        optim.SparseAdam: model[0].parameters(),
        optim.Muon: [model[0].weight, model[2].weight],
    }
    optimizer = kind(chosen.get(kind, model.parameters()), lr=0.05, **settings.get(kind, {}))
    for _ in run.steps(model, optimizers=[optimizer]):
        ids = torch.randint(ROWS, (8,))

        def closure(ids=ids):
            model.zero_grad()
            (loss := loss_of(model, ids)).backward()
            return loss

        optimizer.step(closure)


def scheduler_and_loader(run):
    """The loop of release 0.2.0's manual."""
    model, data = net(), Counter()
    decay = lr_scheduler.ExponentialLR(adam := adam_for(model), 0.9)
    for _ in run.steps(model, optimizers=[adam], stateful={"data": data, "decay": decay}):
        data.at += 1
        fit(model, adam, torch.arange(8) * data.at % ROWS)
        decay.step()


def work_after_the_optimizer(run):
    model, data = net(), Counter()
    for _ in run.steps(model, optimizers=[adam := adam_for(model)], stateful={"data": data}):
        fit(model, adam, torch.arange(8) + data.at)
        with torch.no_grad():
            model[0].weight.clamp_(-1, 1).mul_(0.99)
        data.at += 1


def nothing_passed_in(run):
    model = net()
    adam = adam_for(model)
    parts = [
        lr_scheduler.LinearLR(adam, 0.1, total_iters=5),
        lr_scheduler.CosineAnnealingLR(adam, 9),
    ]
    schedule = lr_scheduler.SequentialLR(adam, parts, [5])
    for _ in run.steps(model):
        fit(model, adam)
        schedule.step()


def built_after_resume(run):
    model, adam = net(), None
    for _ in run.steps(model):
        if adam is None:
            cycle = lr_scheduler.StepLR(adam := adam_for(model), 3, 0.5)
        fit(model, adam)
        cycle.step()


def optimizer_changed_in_mid_run(run):
    model, later = net(), None
    first = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in run.steps(model, optimizers=[first]):
        if step >= 5:
            later = later or optim.RMSprop(model.parameters())
        fit(model, later or first)


def rate_set_by_hand(run):
    model = net()
    for step in run.steps(model, optimizers=[adam := adam_for(model)]):
        adam.param_groups[0]["lr"] = 0.05 / (step + 1)
        fit(model, adam)


def one_cycle(run):
    model = net()
    cycle = lr_scheduler.OneCycleLR(adam := adam_for(model), 0.1, total_steps=20)
    for _ in run.steps(model, optimizers=[adam], stateful={"cycle": cycle}):
        fit(model, adam)
        cycle.step()


def plateau_after_evaluation(run):
    model = net()
    plateau = lr_scheduler.ReduceLROnPlateau(adam := adam_for(model), patience=0, threshold=0.5)
    for step in run.steps(model, optimizers=[adam]):
        fit(model, adam, torch.arange(8) + step)
        if step % 4 == 3:
            with torch.no_grad():
                plateau.step(sum(loss_of(model.eval(), ids) for ids in DataLoader(range(8), 4)))
            model.train()


def moving_average(run):
    model = net()
    ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    for _ in run.steps(model, optimizers=[adam := adam_for(model)], stateful={"ema": ema}):
        fit(model, adam)
        ema.update_parameters(model)
    return ema.state_dict()


def weight_averaging(run):
    model = net()
    swa, anneal = swa_utils.AveragedModel(model), swa_utils.SWALR(adam := adam_for(model), 0.01)
    for step in run.steps(model, optimizers=[adam], stateful={"swa": swa}):
        fit(model, adam)
        if step > 4:
            swa.update_parameters(model)
            anneal.step()
    return swa.state_dict()


def accumulation_inside_a_step(run):
    model = net()
    for _ in run.steps(model, optimizers=[adam := adam_for(model)]):
        for _ in range(3):
            loss_of(model).backward()
        adam.step()
        adam.zero_grad()


def accumulation_across_steps(run):
    model, scale = net(), nn.Parameter(torch.ones(()))
    adam = optim.Adam([*model.parameters(), scale], lr=0.05)
    for step in run.steps(model, optimizers=[adam]):
        (loss_of(model) * scale).backward()
        if step % 3 == 2:
            adam.step()
            adam.zero_grad()


def gradient_scaler(run):
    """The step before the last snapshot overflows, so its optimizer is skipped."""
    model, scaler = net(), torch.amp.GradScaler("cpu", growth_interval=3)
    for step in run.steps(model, optimizers=[adam := adam_for(model)]):
        adam.zero_grad()
        with torch.autocast("cpu"):
            loss = loss_of(model)
        scaler.scale(loss * (torch.inf if step == 7 else 1)).backward()
        scaler.step(adam)
        scaler.update()
    return {"scale": torch.tensor(scaler.get_scale())}


def adversaries(run):
    """Each step ends with gradients on the critic that its optimizer will never apply."""
    model = nn.ModuleDict({"maker": net(), "critic": nn.Linear(3, 1)})
    maker, critic = adam_for(model.maker), adam_for(model.critic)
    for _ in run.steps(model, optimizers=[maker, critic]):
        made = model.maker(torch.randint(ROWS, (8,)))
        for optimizer, sign, seen in (critic, 1, made.detach()), (maker, -1, made):
            optimizer.zero_grad()
            (sign * model.critic(seen).tanh().mean()).backward()
            optimizer.step()


def gradients_zeroed_in_place(run):
    model = nn.ModuleList([net(), net()])
    for step in run.steps(model, optimizers=[adam := adam_for(model)]):
        adam.zero_grad(set_to_none=False)
        loss_of(model[step % 3 == 0]).backward()
        adam.step()


def no_optimizer(run):
    model = net()
    for _ in run.steps(model):
        model.zero_grad()
        loss_of(model).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


def optimizer_in_backward(run):
    model = net()
    adams = {parameter: optim.Adam([parameter], lr=0.05) for parameter in model.parameters()}
    for parameter in adams:
        parameter.register_post_accumulate_grad_hook(
            lambda p: (adams[p].step(), adams[p].zero_grad())[1]
        )
    for _ in run.steps(model):
        loss_of(model).backward()


def sparse_momentum(run):
    model = net(sparse=True)
    sgd = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in run.steps(model, optimizers=[sgd]):
        fit(model, sgd, torch.randint(6, (16,)))


def parameters_of_the_loss(run):
    model, head = net(), nn.Linear(3, 2000)
    adam = optim.AdamW([{"params": model.parameters()}, {"params": head.parameters(), "lr": 0.1}])
    for _ in run.steps(model, optimizers=[adam]):
        fit(lambda ids: head(model(ids)), adam)
    return head.state_dict()


def table_thawed_in_mid_run(run):
    model = net()
    model[0].requires_grad_(False)
    adam = optim.Adam(model[2].parameters(), lr=0.05)
    for step in run.steps(model, optimizers=[adam]):
        if step == 2:
            adam.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.2})
        fit(model, adam)


class Lookahead(optim.Optimizer):
    """A wrapper with state for each parameter, state for none, and a count in its `state_dict`."""

    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {})
        self.inner, self.calls = inner, 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.calls += 1
        self.state["pull"] = self.state.get("pull", 0.9) * 0.9
        for parameter in self.param_groups[0]["params"] if self.calls % 3 == 0 else ():
            slow = self.state[parameter].setdefault("slow", parameter.clone())
            parameter.copy_(slow.lerp_(parameter, self.state["pull"]))

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        super().load_state_dict(state)


def optimizer_of_ones_own(run):
    model = net()
    for _ in run.steps(model, optimizers=[lookahead := Lookahead(adam_for(model))]):
        fit(model, lookahead)


class Vocabulary(nn.Embedding):
    def __init__(self):
        super().__init__(ROWS, 4)
        self.rows = {}

    def forward(self, words):
        return super().forward(
            torch.tensor([self.rows.setdefault(w, len(self.rows)) for w in words.tolist()])
        )

    def get_extra_state(self):
        return self.rows

    def set_extra_state(self, state):
        self.rows = state


class Cooling(nn.Module):
    """Puts a number of its own in `state_dict`, in the way that is older than extra state."""

    heat = 2.0

    def forward(self, values):
        self.heat *= 0.9
        return values * self.heat

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "heat"] = self.heat

    def _load_from_state_dict(self, state, prefix, *_):
        self.heat = state[prefix + "heat"]


def extra_state(run):
    model = nn.Sequential(Vocabulary(), Cooling())
    for _ in run.steps(model, optimizers=[adam := adam_for(model)]):
        fit(model, adam)


def batch_norm(run):
    model = net().append(nn.BatchNorm1d(3))
    for _ in run.steps(model, optimizers=[adam := adam_for(model)]):
        fit(model, adam)


def compiled(run):
    model = net().append(nn.BatchNorm1d(3))
    decay, fast = (
        lr_scheduler.ExponentialLR(adam := adam_for(model), 0.9),
        torch.compile(model, backend="eager"),
    )
    for _ in run.steps(model, optimizers=[adam], stateful={"decay": decay}):
        fit(fast, adam)
        decay.step()


def python_and_numpy_generators(run):
    model = net()
    for _ in run.steps(model, optimizers=[adam := adam_for(model)]):
        shift = int(random.gauss(0, 5) + np.random.randn() * 5)
        fit(model, adam, (torch.arange(8) + shift) % ROWS)


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index + torch.randint(20, ()) + random.randrange(20)


def loading(run, data, **options):
    model, batches = net(), trainer_hooks.Batches(DataLoader(data, 4, shuffle=True, **options))
    for _ in run.steps(model, optimizers=[adam := adam_for(model)], stateful={"data": batches}):
        fit(model, adam, next(batches))


def shuffled_and_augmented(run):
    loading(run, Noisy())


def loader_with_a_generator(run):
    loading(run, range(16), generator=torch.Generator().manual_seed(random.randrange(100)))


def prefetching_workers(run):
    loading(run, Noisy(), num_workers=2, multiprocessing_context="fork")


def persistent_workers(run):
    """The run resumes in its third epoch."""
    data = torch.utils.data.Subset(Noisy(), range(12))
    loading(run, data, num_workers=2, persistent_workers=True, multiprocessing_context="fork")


def batches_drawn_ahead(run):
    model, queue = net(), []
    batches = trainer_hooks.Batches(DataLoader(Noisy(), 7, shuffle=True), ahead=2)
    for _ in run.steps(model, optimizers=[adam := adam_for(model)], stateful={"data": batches}):
        while len(queue) < 3:
            queue.append(next(batches))
        fit(model, adam, queue.pop(0))
