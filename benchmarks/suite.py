"""The benchmarks by name. Each is imported only when run, since some need TorchRec."""

import pkgutil

from benchmarks.report import Figure

BENCHMARKS = {
    "ingest": "ingest:reference",
    "uniform": "ingest:uniform",
    "hot": "lookup:hot",
    "cold": "lookup:cold",
    "p99": "lookup:under_ingest",
    "step": "training:whole_step",
    "embedding": "training:embedding_step",
    "ssd": "ssd:small_cache",
    "hits": "ssd:all_hits",
    "fresh": "freshness:to_replica",
    "scale": "scale:fifty_million",
    "outage": "training:outage",
    "variants": "ingest:variants",
    "encodings": "ingest:encodings",
    "limits": "limits:sizes",
}


def run(name: str, repeats: int) -> list[Figure]:
    return list(pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")(repeats))
