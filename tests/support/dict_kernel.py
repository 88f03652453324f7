"""A compute kernel from outside the package, made of public names only: rows in a dict."""

import numpy as np
import torch

import trainer_hooks
from ps_client import IdRange, RowBatch


class DictBags(torch.nn.Module):
    """Sum pooling and SGD. A new row is its table's `fill`."""

    def __init__(self, spec):
        super().__init__()
        self.spec = spec
        self.rows = [{} for _ in spec.tables]
        self.dirty = [set() for _ in spec.tables]
        self.clock = None

    def forward(self, indices, offsets, per_sample_weights=None):
        bags = (len(offsets) - 1) // len(self.spec.feature_table_map)
        outputs = []
        for feature, number in enumerate(self.spec.feature_table_map):
            table, ends = self.spec.tables[number], offsets[feature * bags :][: bags + 1]
            ids = indices[ends[0] : ends[-1]].tolist()
            new = np.full(table.dim, table.params["fill"], np.float32)
            rows = np.array([self.rows[number].get(i, new) for i in ids], np.float32)
            leaf = torch.from_numpy(rows.reshape(-1, table.dim)).requires_grad_()
            leaf.register_hook(
                lambda grad, n=number, ids=ids, new=new: self.update(n, ids, new, grad)
            )
            bag_of = torch.repeat_interleave(ends.diff())
            outputs.append(torch.zeros(bags, table.dim).index_add(0, bag_of, leaf))
        return torch.cat(outputs, dim=1)

    def update(self, number, ids, new, gradients):
        if self.clock:
            self.clock.backward()
        rows, rate = self.rows[number], self.spec.fused_params["learning_rate"]
        for row_id, gradient in zip(ids, gradients.numpy(), strict=True):
            rows[row_id] = rows.get(row_id, new) - rate * gradient
        self.dirty[number].update(ids)

    def table_parts(self, binding):
        self.clock = binding.clock
        return [DictPart(self, number, binding) for number in range(len(self.rows))]


class DictPart:
    def __init__(self, bags, number, binding):
        table, (index, count) = bags.spec.tables[number], bags.spec.shard
        self.rows, self.dirty, self.clock = bags.rows[number], bags.dirty[number], binding.clock
        self.schema = binding.schema(table.name, table.dim, "float32")
        self.columns = (0, table.dim)
        self.id_range = IdRange(modulus=count, remainder=index)

    def take_dirty(self):
        with self.clock.reading():
            ids = np.array(list(self.dirty), np.int64)
            self.dirty.clear()
        return ids

    def ids_from(self, first, limit):
        with self.clock.reading():
            return np.array(sorted(i for i in self.rows if i >= first)[:limit], np.int64)

    def read(self, ids):
        with self.clock.reading() as step:
            found = np.array([i in self.rows for i in ids.tolist()], bool)
            rows = np.array([self.rows[i] for i in ids[found].tolist()], np.float32)
        steps = np.full(len(rows), step)
        return RowBatch(ids[found], rows.reshape(-1, self.schema.dim), steps, deleted=ids[~found])

    def clear(self, step):
        self.rows.clear()

    def write(self, batch):
        self.rows.update(zip(batch.ids.tolist(), batch.rows.copy(), strict=True))


def _rows_in_memory(table):
    return 1000


def register():
    trainer_hooks.register_kernel("dict", DictBags, rows_in_memory=_rows_in_memory)
