import torch

import trainer_hooks
from tests.support.ssd import VOCABULARY, in_memory, touch
from trainer_hooks import SSDEmbeddingBags, SSDTable
from trainer_hooks.reports.memory import MemoryUse


def test_the_report_has_each_tables_bytes_where_they_are(tmp_path, client):
    with SSDEmbeddingBags([SSDTable("user", 16, 50)], tmp_path, optimizer="adagrad") as bags:
        model = torch.nn.ModuleDict(
            {
                "ssd": bags,
                "tbe": in_memory([SSDTable("item", 8, 1)], "rowwise_adagrad", table_names=["item"]),
                "[bold]words": torch.nn.Embedding(10, 4),
                "top": torch.nn.Linear(4, 10),
                "tied": torch.nn.Linear(4, 10),
            }
        )
        model["tied"].weight = model["top"].weight
        for start in range(0, 200, 50):
            touch(bags, list(range(start, start + 50)))
        bags.flush()
        assert trainer_hooks.memory_report(model).total(kind="streaming") == MemoryUse()
        with trainer_hooks.attach(model, client.address, model_name=client.model):
            report = trainer_hooks.memory_report(model)
    uses = report.uses
    assert uses["ssd.user", "weights"] == MemoryUse(ssd=200 * 16 * 4)
    assert uses["ssd.user", "optimizer_state"] == MemoryUse(ram=50 * 16 * 4, ssd=200 * 16 * 4)
    assert 50 * 16 * 4 < uses["ssd.user", "cache"].ram < 50 * (16 * 4 + 120)
    assert report.total().ssd == sum(path.stat().st_size for path in tmp_path.rglob("*.sst"))
    assert report.total(table="tbe.item") == MemoryUse(ram=len(VOCABULARY) * (8 * 4 + 4))
    assert uses["[bold]words", "weights"] == MemoryUse(ram=10 * 4 * 4)
    assert uses["", "dense"] == MemoryUse(ram=(40 + 10 + 10) * 4)
    assert uses["", "streaming"].ram >= 50
    assert "[bold]words" in str(report)
