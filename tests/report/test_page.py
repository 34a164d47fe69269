from dataclasses import replace

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement
from ray_reshard.report.page import render
from tests.support.browser import chromium
from tests.support.plans import arranged, stored
from tests.support.runs import SPIKE, diverging_run
from tests.support.tensors import save_file

TP2, TP4 = Mesh.of({"tp": 2}), Mesh.of({"tp": 4})
ROWS, COLUMNS = (("tp",), ()), ((), ("tp",))
BACKSPACE = "\ue003"

# The colour of a point of a canvas, and the tip that the pointer gets there.
PROBE = """
const [selector, n, x, y] = arguments, canvas = document.querySelectorAll(selector)[n];
const box = canvas.getBoundingClientRect();
const at = {clientX: box.left + x * box.width, clientY: box.top + y * box.height};
canvas.dispatchEvent(new MouseEvent("mousemove", at));
const pixel = canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1);
return [pixel.data.join(), canvas.title];
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    def open_page(source, placements, totals=None):
        page = tmp_path / "plan.html"
        page.write_text(render(source, arranged(source, placements), totals or {}), "utf-8")
        browser.open(page)

    yield open_page
    assert browser.errors() == []


def test_the_page_draws_cuts_steps_bytes_and_traffic(browser, show):
    source = stored({"w": ((64, 32), Placement(TP2, ROWS))})
    show(source, {"w": Placement(TP4, COLUMNS)}, {"tensors": 1200, "bytes_written": 3 << 20})
    assert browser.texts("#totals dt, #totals dd") == [
        "tensors",
        "1,200",
        "bytes written",
        "3.0 MiB",
    ]
    assert browser.run("return performance.getEntriesByType('resource').length") == 0

    before = [browser.run(PROBE, "article canvas", 0, 0.1, y) for y in (0.1, 0.9)]
    after = [browser.run(PROBE, "article canvas", 1, x, 0.1) for x in (0.1, 0.4, 0.6, 0.9)]
    assert before[1][1] == "rank 1: rows 32:64, columns 0:32"
    assert after[2][1] == "rank 2: rows 0:64, columns 16:24"
    colours = [colour for colour, _ in after]
    assert len(set(colours)) == 4
    assert [colour for colour, _ in before] == colours[:2]

    assert browser.run(PROBE, "#ranks", 0, 0.875, 0.5) == [colours[3], "rank 3: 2.0 KiB"]
    assert browser.run(PROBE, "#traffic", 0, 0.95, 0.6)[1] == "rank 1 to 3: 1.0 KiB"
    actions = browser.texts("details[open] td:first-child")
    assert actions == ["1. send", "2. split dimension 1", "3. all-to-all, join 0, split 1"]
    browser.click("details:last-of-type summary")
    assert browser.texts("details[open] summary")[1].startswith("Fallback")


def test_hostile_names_stay_text(browser, show):
    names = [
        "</script><script>window.ran = 1</script>",
        '<img src=x onerror="window.ran = 1">',
        "<!--<script>",
        "$data ${style} \\ \u2028 &amp; é",
    ]
    mesh = Mesh.of({"<b>": 2})
    placement = Placement(mesh, (("<b>",),))
    source = stored({name: ((2 * n,), placement) for n, name in enumerate(names, 1)})
    show(replace(source, url="<i>run</i>"), source.placements, {"<u>": 1})
    assert sorted(browser.texts("h3")) == sorted(names)
    browser.type("#search", "<img")
    assert browser.texts(".matches li") == [names[1]]
    assert browser.texts("#url, dt") == ["<i>run</i>", "<u>"]
    assert browser.texts("img, i, u, #route b, figcaption b ~ b") == []
    assert browser.run("return [window.ran, document.scripts.length]") == [None, 2]


def test_scalars_vectors_stacks_and_empty_tensors_are_drawn(browser, show):
    stack = ((), (), ("tp",))
    shapes = {(): (), (8,): (("tp",),), (0, 4): ROWS, (4, 2, 8): stack}
    source = stored({str(shape): (shape, Placement(TP2, cut)) for shape, cut in shapes.items()})
    show(source, {str(shape): Placement(TP4, cut) for shape, cut in shapes.items()})
    assert browser.texts("h3") == ["(4, 2, 8)", "(8,)", "()", "(0, 4)"]
    assert browser.texts(".note") == ["The pictures show dimensions 0 and 2."]
    assert browser.run(PROBE, "article canvas", 3, 0.9, 0.5)[1].endswith("columns 6:8")


def test_92000_tensors_on_1024_ranks_make_a_small_document_that_can_be_searched(browser, show):
    mesh = Mesh.of({"ep": 256, "tp": 4})
    cuts = {
        cut: [Placement(mesh, cut, (("ep", (n,)),)) for n in range(256)] for cut in (ROWS, COLUMNS)
    }
    experts = {f"layers.{n // 256}.experts.{n % 256}.up": n % 256 for n in range(91_980)}
    others = {f"other.{n}": ((4 * n, 4), cuts[ROWS][0]) for n in range(1, 21)}
    source = stored({name: ((64, 64), cuts[ROWS][n]) for name, n in experts.items()} | others)
    show(source, source.placements | {name: cuts[COLUMNS][n] for name, n in experts.items()})
    assert browser.texts("#found") == ["92,000 tensors in 21 groups"]
    assert browser.texts("h3")[0] == "layers.{0-359}.experts.{0-255}.up"
    assert browser.run("return document.querySelectorAll('*').length") < 1000
    assert len(browser.texts("article")) == 12
    browser.click("#more")
    assert len(browser.texts("article")) == 21

    browser.type("#search", "LAYERS.359.*.7.")
    assert browser.texts(".matches li") == ["layers.359.experts.7.up"]
    browser.type("#search", "absent")
    assert browser.texts("#found, article") == ["0 tensors in 0 groups"]
    browser.type("#search", f"x{BACKSPACE}")
    assert browser.texts("#found") == ["92,000 tensors in 21 groups"]


# Each row's name, with the colour and the tip of each of its cells.
CELLS = """
return [...document.querySelectorAll(".steps-by-layer tbody tr")].map(({cells: [name, ...steps]}) =>
  [name.textContent, steps.map(cell => [getComputedStyle(cell).backgroundColor, cell.title])]);
"""


def test_the_page_of_stats_draws_layers_against_steps(browser, tmp_path):
    diverging_run(tmp_path / "run", "step_{}/model.safetensors")
    ray_reshard.stats(tmp_path / "run", html=tmp_path / "stats.html")
    browser.open(tmp_path / "stats.html")
    assert browser.texts("thead th") == [f"step {step}" for step in (50, 100, 200, 1000, 1500)]
    rows = dict(browser.run(CELLS))
    assert [name for name in rows if "layers" in name] == [f"model.layers.{n}" for n in range(12)]
    calm, spiking, bad = ([colour for colour, _ in rows[f"model.layers.{n}"]] for n in (1, 2, 10))
    assert [ours == usual for ours, usual in zip(spiking, calm, strict=True)] == [1, 1, 0, 1, 1]
    assert [colour == "rgb(0, 0, 0)" for colour in bad] == [0, 0, 0, 1, 1]
    assert rows["model.layers.11"][3][1] == "step 1000: 0 NaN, 8 infinite"
    assert browser.texts("#jumps td")[:2] == [SPIKE, "at step 200"]
    assert browser.run("return performance.getEntriesByType('resource').length") == 0
    assert browser.errors() == []


def test_hostile_names_stay_text_in_the_page_of_stats(browser, tmp_path):
    names = ["</th><script>window.ran = 1</script>", '<img src=x onerror="x">', "<!-- $style &amp;"]
    sources = [tmp_path / name for name in ('"><b id=a>', "'><b id=b>", "<b id=c>")]
    for source, value in zip(sources, (1, 2, np.nan), strict=True):
        save_file(source / "model.safetensors", {name: np.full(2, value, "f4") for name in names})
    ray_reshard.stats(sources, html=tmp_path / "stats.html")
    browser.open(tmp_path / "stats.html")
    rows = dict(browser.run(CELLS))
    assert sorted(rows) == sorted(browser.texts("#jumps td:first-child")) == sorted(names)
    assert rows[names[0]][0][1].startswith(f"{sources[0]}: norm")
    assert browser.texts("script, img, b") == browser.errors() == []
