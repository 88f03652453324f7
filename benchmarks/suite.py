"""The benchmarks by name. Each is imported only when run, since some need TorchRec."""

import pkgutil

from benchmarks.report import Figure

BENCHMARKS = {
    "ingest": "ingest:reference",
    "uniform": "ingest:uniform",
    "ranks": "ingest:ranks",
    "far-writer": "ingest:distant",
    "full-send": "full_send:while_training",
    "full-send-scale": "full_send:fifty_million",
    "hot": "lookup:hot",
    "cold": "lookup:cold",
    "p99": "lookup:under_ingest",
    "bulk": "bulk:whole_table",
    "restore": "restoring:large_model",
    "far-resume": "restoring:small_tables",
    "ranking": "ranking:one_call",
    "far-lookups": "concurrency:at_a_distance",
    "many-labels": "many_snapshots:lookup_by_label",
    "long-switch": "many_snapshots:long_switch",
    "ranking-p99": "ranking:under_ingest",
    "step": "training:whole_step",
    "embedding": "training:embedding_step",
    "python": "training:python_loop",
    "two-ranks": "training:two_ranks",
    "ssd": "ssd:small_cache",
    "hits": "ssd:all_hits",
    "fresh": "freshness:to_replica",
    "predict": "predictions:while_following",
    "switch": "switching:between_snapshots",
    "scale": "scale:fifty_million",
    "snapshot": "resuming:pause",
    "snapshots": "resuming:speed",
    "resume": "resuming:rows_moved",
    "served": "resuming:served",
    "backup": "backups:after_a_change",
    "start": "backups:replica_start",
    "backup-memory": "backups:memory",
    "move": "moving:move",
    "mirror": "moving:mirror",
    "recover": "moving:recover",
    "file-memory": "files:memory",
    "outage": "training:outage",
    "variants": "ingest:variants",
    "encodings": "ingest:encodings",
    "limits": "limits:sizes",
    "crowd": "crowd:everything",
}
PARTS = {
    "full-size": "full_send:reference_size",
    "crowd-idle": "crowd:idle_followers",
    "crowd-busy": "crowd:busy_followers",
    "crowd-ranks": "crowd:many_ranks",
    "crowd-late": "crowd:late_follower",
}
"""These run only when they are named: `full-size` is large, and `crowd` covers the rest."""


def run(name: str, repeats: int) -> list[Figure]:
    return list(pkgutil.resolve_name(f"benchmarks.{(BENCHMARKS | PARTS)[name]}")(repeats))
