"""Keeps a FAISS index of one table fresh, and prints a row's nearest neighbors as they change.

    pip install faiss-cpu
    python examples/faiss_index.py t_cat_0 17 [--label production]

The server is at PS_ADDRESS, or the default port. dlrm_train.py streams a table of that name.
"""

import argparse
import sys
import threading
import time

import faiss
import numpy as np
import torch

import serving_hooks
from ps_client import Client, errors


class FreshIndex:
    """Inner-product search over an embedding table. `update` is for `follow`'s `on_update`."""

    def __init__(self, items: torch.nn.Embedding) -> None:
        self._vectors = items.weight.detach().numpy()  # a view, which the replica keeps fresh
        self._index = faiss.IndexIDMap2(faiss.IndexFlatIP(items.embedding_dim))
        self._lock = threading.Lock()  # FAISS cannot search while it changes

    def update(self, update: serving_hooks.Update) -> None:
        # The replica's thread calls this, and changes no row until it returns.
        with self._lock:
            self._index.remove_ids(np.concatenate((update.ids, update.deleted)))
            self._index.add_with_ids(self._vectors[update.ids], update.ids)

    def neighbors(self, row_id: int, count: int) -> list[int]:
        with self._lock:
            try:
                query = self._index.reconstruct(row_id)
            except RuntimeError:  # it has no row
                return []
            _, found = self._index.search(query[None], count + 1)
        return [other for other in found[0].tolist() if other not in (row_id, -1)][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="its name, or the end of it")
    parser.add_argument("id", type=int)
    parser.add_argument("--label", help="follow this label, and not every change")
    args = parser.parse_args()

    with Client() as client:
        table = client.table(args.table, label=args.label)
    if table.num_rows is None:
        sys.exit(f"faiss_index.py: {table.name!r} has unbounded ids; choose a table of fixed size")
    items = torch.nn.Embedding(table.num_rows, table.dim)
    index = FreshIndex(items)

    with serving_hooks.follow(
        items, prefix=f"{table.name}.", label=args.label, on_update=index.update
    ) as replica:
        replica.wait_until_ready()
        shown = None
        while not replica.error:
            if (nearest := index.neighbors(args.id, 5)) != shown:
                print(f"step {replica.step}  nearest to {args.id}: {nearest}", flush=True)
                shown = nearest
            time.sleep(0.5)
        raise replica.error


if __name__ == "__main__":
    try:
        main()
    except (errors.PSError, TimeoutError) as error:
        sys.exit(f"faiss_index.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
