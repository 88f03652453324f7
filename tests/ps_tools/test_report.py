import functools
import html
import http.server
import json
import os
import re
import subprocess
import threading

import numpy as np
import pytest

from ps_client import RowBatch
from tests.support.deployments import tool
from tests.support.inspecting import ODD_IDS, Inspector, fill
from tests.support.servers import wait_until

MARKUP = "</script></title><img src=x onerror=\"document.title='hit'\"> {{ 7*7 }} &amp; 用户"
CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *["--no-sandbox"] * (os.geteuid() == 0),
]
# The report allows no script but its own, so a page around it looks inside.
READER = """<meta charset="utf-8"><link rel="icon" href="data:,"><pre></pre>
<iframe src="report.html" width="%d" height="800"></iframe>
<script>
const frame = document.querySelector("iframe");
const all = (query) => [...frame.contentDocument.querySelectorAll(query)];
const names = (query) => all(`.tables ${query} .name`).map((each) => each.textContent);
const after = (target, event, action) => new Promise((done) => {
  target.addEventListener(event, () => setTimeout(done), {once: true});
  action();
});
const filtering = () => [all("#filter")[0].value, names("details:not([hidden])")];

async function useFilterAndLinks(seen) {
  all("#filter")[0].value = "T_29";
  all("#filter")[0].dispatchEvent(new Event("input"));
  seen.filtered = filtering();
  seen.links = all(".concerns a").map((link) => link.textContent);
  await after(frames[0], "hashchange", () => all(".concerns a").at(-1).click());
  const {top, left} = all(":target summary")[0].getBoundingClientRect();
  seen.linked = frame.contentDocument.elementFromPoint(left + 20, top + 2).closest("details[open]")
    ?.querySelector(".name").textContent;
  await after(frames[0], "hashchange", () => history.back());
  seen.back = [filtering()];
  await after(frame, "load", () => frames[0].location.assign("elsewhere.html"));
  await after(frame, "load", () => history.back());
  seen.back.push(filtering());
}

async function look() {
  let page = frame.contentDocument;
  const seen = {title: page.title, text: page.body.innerText, tables: names("details")};
  seen.open = names("details[open]");
  seen.foreign = all("img").length + all("script").length - 1;
  if (page.querySelector("#filter")) await useFilterAndLinks(seen);
  page = frame.contentDocument;
  for (const each of all("details")) Object.assign(each, {hidden: false, open: true});
  const drawn = (svg) => svg.querySelector(".bars, .dots").getBBox().width > 0;
  seen.drawn = all("svg[role=img]").filter(drawn).length;
  seen.counts = all(".counts")[0].textContent.trim().split(/\\s+/);
  const figures = [...all(".tables summary")[0].querySelectorAll(".figure")];
  seen.figures = figures.map((each) => each.textContent);
  for (const each of figures.slice(0, -1)) each.firstChild.data = "178,000,000 ";
  for (const each of all("#totals strong")) each.textContent = "178,000,000";
  seen.cramped = [...figures, ...all("#totals strong")].filter((each) => {
    return each.scrollWidth > each.clientWidth + 1;
  }).length;
  seen.overflow = page.documentElement.scrollWidth - page.documentElement.clientWidth;
  document.querySelector("pre").textContent = JSON.stringify(seen);
}
onload = () => setTimeout(look);
</script>"""


def put(client, **tables):
    """Some rows of each table, at one step."""
    with client.writer() as writer:
        for name, (ids, rows) in tables.items():
            writer.put(name, ids, np.asarray(rows, np.float32), step=2)


@pytest.mark.parametrize("any_client", ["fleet"], indirect=True)
def test_the_report_has_each_tables_figures_with_the_biggest_change_first(any_client, tmp_path):
    big = fill(any_client, "big", range(900), dim=1024)
    small, _, _ = (fill(any_client, name, ODD_IDS) for name in ("small", "same", "gone"))
    fill(any_client, "spoiled", range(3), allow_non_finite=True)
    any_client.create_snapshot("old")
    any_client.promote("old")
    any_client.drop_table("gone")
    any_client.create_table("new", 4)
    put(
        any_client,
        big=([3, 700, 900], [big.rows[3] * 2, big.rows[700] * 4, big.rows[0]]),
        small=([-1], small.rows[1:2] * 100),
        spoiled=([1], [[np.nan] * 4]),
        new=([1, 2], np.ones((2, 4))),
        same=(ODD_IDS[:1], any_client.get("same", ODD_IDS[:1]).rows),
    )
    with any_client.writer() as writer:
        writer.delete("big", [10, 11], step=2)
    any_client.create_snapshot("new")
    fill(any_client, "only-live", [1])

    found = Inspector(any_client).json("report", tmp_path / "r.html")
    assert (found["old"]["snapshot"], found["new"]["snapshot"]) == ("old", "new")
    counts = [
        (each["table"], *(each[kind]["count"] for kind in ("added", "changed", "removed")))
        for each in found["tables"]
    ]
    assert counts == [
        ("spoiled", 0, 1, 0),
        ("small", 0, 1, 0),
        ("new", 2, 0, 0),
        ("gone", 0, 0, 7),
        ("big", 1, 2, 2),
        ("same", 0, 0, 0),
    ]
    table = found["tables"][4]
    before, after = np.vstack((big.rows, np.zeros(1024))), np.vstack((big.rows, big.rows[0]))
    after[[3, 700, 10, 11]] *= np.array([[2], [4], [0], [0]])
    assert table["change"] == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before))
    assert [row["id"] for row in table["movers"]] == [700, 3]
    for name, rows in (("norm", after), ("norm_before", before)):
        norms, bins = np.linalg.norm(rows.astype(float), axis=1), table[name]["bins"]
        assert [n for *_, n in bins] == [((a <= norms) & (norms < b)).sum() for a, b, _ in bins]
        assert sum(n for *_, n in bins) == np.count_nonzero(norms)
    page = (tmp_path / "r.html").read_text()
    assert all(words in page for words in ("infinity in 1 row", "id -1 (from", "is gone"))


def scaled(**factors):
    """A thousand rows of norm 1, some of which are scaled, as by `row_3=10`."""
    rows = np.full((1000, 4), 0.5)
    for name, factor in factors.items():
        rows[int(name.removeprefix("row_"))] *= factor
    return dict(enumerate(rows))


def plus(rows, ids, value=0.5):
    return rows | {each: np.full(4, value) for each in ids}


FIRST_TEN = list(range(10))
CHANGES = {
    "trained": (scaled(), scaled(row_1=3, row_2=0.2, row_3=0), []),
    "first touched": (scaled(row_1=0.001), plus(scaled(), [1000]), []),
    "always infinite": (scaled(row_1=np.inf), scaled(row_1=np.inf, row_2=2), []),
    "turned over": (
        scaled(),
        plus({}, range(900, 1900)),
        [("rows_lost", FIRST_TEN)],
    ),
    "zeroed": (scaled(), plus({}, range(1000), 0), [("zeroed", FIRST_TEN)]),
    "mostly zeroed": (scaled(), plus(scaled(), range(600), 0), [("zeroed", FIRST_TEN)]),
    "beside a larger": (scaled(row_1=900), scaled(row_1=900, row_7=500), [("grown", [7])]),
    "new and huge": (scaled(), plus(scaled(), [-5], 6), [("grown", [-5])]),
    "new beside a larger": (
        scaled(row_1=900),
        plus(scaled(row_1=900), [-5], 250),
        [("grown", [-5])],
    ),
    "spoiled and repaired": (scaled(row_1=np.nan), scaled(row_2=np.nan), [("non_finite", [2])]),
    "new and spoiled": (scaled(), plus(scaled(), [-5], np.inf), [("non_finite", [-5])]),
}


def snapshot_of(client, name, **tables):
    """Each table comes to have just these rows."""
    with client.writer() as writer:
        for table, rows in tables.items():
            client.create_table(table, 4, allow_non_finite=True)
            writer.delete(table, [i for batch in client.scan(table) for i in batch.ids], step=1)
            writer.put(table, list(rows), np.float32(list(rows.values())), step=1)
    client.create_snapshot(name)


def test_each_warning_names_its_rows_and_ordinary_training_has_none(client, tmp_path):
    for side, name in enumerate(("old", "new")):
        snapshot_of(client, name, **{table: change[side] for table, change in CHANGES.items()})
    warnings = Inspector(client).json("report", tmp_path / "r.html")["warnings"]
    found = {t: [(w["kind"], w["ids"]) for w in warnings if w["table"] == t] for t in CHANGES}
    assert found == {table: expected for table, (_, _, expected) in CHANGES.items()}
    for each in warnings:
        assert re.search(f"ids? {each['ids'][0]}", each["text"])
        assert each["text"] in (tmp_path / "r.html").read_text()


def test_check_fails_only_if_there_is_a_warning(client, tmp_path):
    def check(*options):
        result = Inspector(client).run("report", tmp_path / "r.html", "--force", *options)
        return result.exit_code, "Warning: Table 't' has rows whose norm" in result.stdout

    for name, rows in (("a", scaled()), ("b", scaled(row_1=2)), ("c", scaled(row_1=50))):
        snapshot_of(client, name, t=rows)
    assert check("--check", "--snapshot", "b") == (0, False)
    assert (check("--check"), check()) == ((1, True), (0, True))


def test_it_says_that_other_tables_were_left_out(client, tmp_path):
    snapshot_of(client, "a", t=scaled(), u=scaled(), v=scaled())
    said = Inspector(client).text("report", tmp_path / "r.html", "--table", "u")
    assert all(
        "leaves out 2 other tables" in each for each in (said, (tmp_path / "r.html").read_text())
    )


def test_it_warns_of_a_newer_snapshot_that_is_not_at_one_step(client, tmp_path):
    snapshot_of(client, "good", t=scaled())
    client.promote("good")
    with client.writer() as writer:
        writer.put("t", [1], np.full((1, 4), 9, np.float32), step=2)
        wait_until(lambda: client.get("t", [1]).rows.min() == 9)
        assert not client.create_snapshot("torn").whole
    result = Inspector(client).run("report", tmp_path / "r.html", "--check")
    assert result.exit_code == 1 and "'torn' is newer, but is not at one step" in result.stdout
    assert "is newer, but is not at one step" in (tmp_path / "r.html").read_text()


def test_it_warns_of_a_snapshot_that_was_rolled_back(client, tmp_path):
    for name in ("good", "bad"):
        snapshot_of(client, name, t=scaled())
    client.rollback("good")
    found = Inspector(client).json("report", tmp_path / "r.html", "--snapshot", "bad")
    assert [each["kind"] for each in found["warnings"]] == ["abandoned"]


def test_it_has_the_tags_of_both_snapshots(client, tmp_path):
    for name, auc in (("a", 0.8125), ("b", 0.7625)):
        snapshot_of(client, name, t=scaled())
        client.tag(name, {"auc": auc})
    found = Inspector(client).json("report", tmp_path / "r.html")
    assert (found["old"]["tags"], found["new"]["tags"]) == ({"auc": 0.8125}, {"auc": 0.7625})
    assert re.search(r"auc.*0\.8125.*auc.*0\.7625", (tmp_path / "r.html").read_text(), re.DOTALL)


def test_what_is_compared_with_what(client, tmp_path):
    inspect, path = Inspector(client), tmp_path / "r.html"

    def sides(*options):
        found = inspect.json("report", path, "--force", *options)
        return found["old"] and found["old"]["snapshot"], found["new"]["snapshot"]

    assert "no tables" in inspect.error("report", path)
    assert not list(tmp_path.iterdir())
    fill(client, "t", range(9))
    assert sides() == (None, None)
    client.create_snapshot("a")
    assert sides() == (None, "a") and "no earlier snapshot" in path.read_text()
    client.create_snapshot("b")
    client.create_snapshot("c")
    assert sides() == ("b", "c")
    client.promote("a")
    assert sides() == ("a", "c") and sides("--live", "--since", "latest") == ("c", None)
    assert (
        sides("--label", "production") == ("a", "a") and "Nothing was compared" in path.read_text()
    )
    assert "--force" in inspect.error("report", path)
    assert "cannot write" in inspect.error("report", tmp_path / "nowhere" / "r.html")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_tables_with_little_to_draw(client, tmp_path):
    rows = {
        "empty": np.zeros((0, 4), np.float32),
        "zeros": np.zeros((9, 4), np.float32),
        "alike": np.ones((9, 4), np.float16),
        "narrow": np.arange(9, dtype=np.float32)[:, None],
        "infinite": np.full((9, 4), -np.inf, np.float32),
        "huge": np.float32([[3e38, -3e38], [1e-45, 0], [-3e38, 3e38], [1, 1]]),
        "flags": np.eye(5, dtype=bool),
        "counts": np.int64([[2**63 - 1, 0], [-(2**63), 1], [5, 5]]),
        "widest": np.eye(5, 65_536, dtype=np.float32),
    }
    for step, order in enumerate((1, -1)):
        with client.writer() as writer:
            for name, values in rows.items():
                client.create_table(name, values.shape[1], values.dtype, kind="buffer")
                ids = np.arange(len(values))
                writer.put_many([(name, RowBatch(ids, values[::order].copy(), ids * 0 + step))])
        client.create_snapshot(f"step-{step}")
        found = Inspector(client).json("report", tmp_path / f"{step}.html", "--live")
        assert {each["table"]: each["rows"] for each in found["tables"]} == {
            name: len(values) for name, values in rows.items()
        }
    Inspector(client).text("report", tmp_path / "both.html", "--live", "--since", "step-0")
    assert not re.search(r'="[^"]*(nan|inf|\d{19})[^"]*"', (tmp_path / "both.html").read_text())


@pytest.fixture
def browse(tmp_path):
    """Opens report.html in Chromium, and returns what READER saw."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    def browse(width):
        requests.clear()
        (tmp_path / "index.html").write_text(READER % width)
        (tmp_path / "elsewhere.html").write_text("<p>Another page")
        profile = f"--user-data-dir={tmp_path / f'profile-{width}'}"
        url = f"http://127.0.0.1:{server.server_port}/"
        command = [tool("chromium"), *CHROMIUM_FLAGS, profile, "--dump-dom", url]
        command.insert(-1, "--virtual-time-budget=60000")
        dom = subprocess.run(command, capture_output=True, check=True, timeout=200).stdout.decode()
        assert set(requests) <= {"/", "/report.html", "/elsewhere.html"}
        seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
        assert (seen["foreign"], seen["overflow"], seen["cramped"]) == (0, 0, 0)
        return seen

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield browse
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("model_name", [MARKUP], ids=["markup"])
def test_in_a_browser_names_stay_text_with_one_snapshot_and_with_two(client, tmp_path, browse):
    names = [MARKUP, "user", "x" * 500]
    for name in names:
        fill(client, name, [*ODD_IDS, *range(10, 40)])
    client.create_snapshot(MARKUP)
    Inspector(client).text("report", tmp_path / "report.html")
    seen = browse(1200)
    assert seen["title"] == f"{MARKUP}: embedding report" and seen["text"].count(MARKUP) == 3
    assert (seen["open"], seen["drawn"]) == (names, 6)

    client.promote(MARKUP, label=MARKUP)
    client.tag(MARKUP, {MARKUP: MARKUP})
    for name in names:
        fill(client, name, ODD_IDS, seed=1)
    Inspector(client).text("report", tmp_path / "report.html", "--live", "--force")
    seen = browse(390)
    assert seen["text"].count(MARKUP) == 6 and str(2**63 - 1) in seen["text"]
    assert (sorted(seen["open"]), seen["drawn"]) == (names, 9)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 390])
def test_in_a_browser_many_tables_fold_filter_and_open(client, tmp_path, browse, width):
    names, rows = [f"t_{n}" for n in range(40)], np.random.default_rng(0).random((20, 4))
    for name in names:
        client.create_table(name, 4)
    put(client, **dict.fromkeys(names, (range(20), rows)))
    client.create_snapshot("old")
    scales = [1 + n / 100 for n in range(30)] + list(range(20, 30))
    put(client, **{name: (range(20), rows * by) for name, by in zip(names, scales, strict=True)})
    client.create_snapshot("new")
    Inspector(client).text("report", tmp_path / "report.html")
    seen = browse(width)
    assert (seen["tables"], seen["open"], seen["drawn"]) == (names[::-1], ["t_39"], 119)
    assert "39 of 40" in seen["text"]
    assert (seen["links"], seen["linked"]) == (names[:29:-1], "t_30")
    assert [seen["filtered"], *seen["back"]] == [["T_29", ["t_29"]]] * 3
    assert seen["figures"] == [
        "20 rows",
        "0 added",
        "20 changed",
        "0 deleted",
        "size of change: 28x",
    ]
    assert seen["counts"][0] == "0" and int(seen["counts"][2]) == 2 * int(seen["counts"][1])
