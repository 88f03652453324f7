"""Jobs under Lightning and Transformers. Each gives its final state and its counts.

`to` is None for the twin, which trains without our callback. `stop` is called before each step with
the stream and the number of steps so far.
"""

import os
import warnings

import torch
from torch.utils.data import DataLoader, IterableDataset

import trainer_hooks
from tests.trainer_hooks.resume.plain_jobs import Counter, Noisy, loss_of, net

OPTIONS = {"snapshot_every": 4, "takeover": True}


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randint(60, ())


class Numbered(Counter):
    """A loader that knows its place."""

    def __iter__(self):
        while True:
            self.at += 1
            yield torch.arange(4) * self.at % 60


def lightning_job(to, folder, stop, data="shuffled", **settings):
    import lightning
    import torchmetrics

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.best = net(), 0.0
            self.mean = torchmetrics.MeanMetric()

        def on_train_epoch_start(self):
            self.weight = 1 / (1 + self.current_epoch)

        def on_train_batch_start(self, *_):
            stop(callbacks[-1].stream if to else None, self.global_step)

        def training_step(self, ids):
            self.log(
                "loss", loss := loss_of(self.net, ids) * self.weight, on_epoch=True, batch_size=4
            )
            self.mean.update(loss.detach())
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss

        def on_train_epoch_end(self):
            self.best += float(self.trainer.callback_metrics["loss_epoch"])
            self.best += float(self.trainer.callback_metrics["mean"])

        def validation_step(self, ids):
            self.log("checked", loss := loss_of(self.net, ids), batch_size=4)
            self.best += 0 if self.trainer.sanity_checking else float(loss)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["best"] = self.best

        def on_load_checkpoint(self, checkpoint):
            self.best = checkpoint["best"]

        def configure_optimizers(self):
            adam, schedulers = torch.optim.Adam(self.parameters(), 0.05), torch.optim.lr_scheduler
            plateau = schedulers.ReduceLROnPlateau(adam, "min", 0.8, 0, threshold=0.9)
            return [adam], [
                {"scheduler": schedulers.ExponentialLR(adam, 0.95), "interval": "step"},
                {"scheduler": schedulers.StepLR(adam, 1, 0.7)},
                {"scheduler": plateau, "monitor": "checked", "strict": False},
            ]

    warnings.simplefilter("ignore")
    callbacks = [lightning.pytorch.callbacks.EarlyStopping("checked", patience=99, strict=False)]
    callbacks += [trainer_hooks.lightning.Resume(**to, **OPTIONS)] if to else []
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", default_root_dir=folder, callbacks=list(callbacks), **quiet, **settings
    )
    workers = {"num_workers": 1, "persistent_workers": True} if data == "persistent" else {}
    loaders = {
        "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
        "even": lambda: DataLoader(Noisy(), 5, shuffle=True),
        "persistent": lambda: DataLoader(Noisy(), 7, shuffle=True, **workers),
        "endless": lambda: DataLoader(Endless(), 4),
        "stateful": Numbered,
    }
    checks = DataLoader(Noisy() if workers else range(8), 4, **workers)
    trainer.fit(module := Module(), loaders[data](), checks)
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    counts = trainer.global_step, trainer.current_epoch, rate, module.best, callbacks[0].wait_count
    return module.state_dict(), counts


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        words = (torch.arange(6) * index + torch.randint(3, (6,))) % 50
        return {"input_ids": words, "labels": words}


def transformers_job(to, folder, stop, **settings):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers

    class Stopper(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            stop(resume.stream if to else None, state.global_step)

    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        warmup_steps=3,
        eval_strategy="steps",
        eval_steps=4,
        logging_steps=3,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=Sentences(), eval_dataset=Sentences(), callbacks=[Stopper()]
    )
    if to:
        trainer.add_callback(resume := trainer_hooks.transformers.Resume(trainer, **to, **OPTIONS))
    trainer.train()
    history = trainer.state.log_history
    losses = [(each["step"], each.get("loss"), each.get("eval_loss")) for each in history]
    return model.state_dict(), (trainer.state.global_step, trainer.state.epoch, losses)
