"use strict";
// Names come from the checkpoint, so they enter the page through textContent alone.
const plan = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const GROUPS_AT_ONCE = 12;
const MATCHES_LISTED = 5;
const INK = "#1c2430", QUIET = "#5b6678", EMPTY = "#eef1f5";
const PALETTE = [
  "#5b8fd6", "#f2a24b", "#62b88a", "#e4736f", "#a488d4", "#59bfd0", "#dfc752", "#e493c0",
];

const colour = (rank) => PALETTE[rank] ?? `hsl(${(rank * 137.508) % 360} 55% 64%)`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

// Drawing

/** Clears a canvas. The tip of a `cell` shows when the pointer is on it. */
function surface(canvas) {
  const { width, height } = canvas.getBoundingClientRect();
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d"), tips = [];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  canvas.onmousemove = ({ offsetX: x, offsetY: y }) => {
    const inside = ([left, top, w, h]) => x >= left && x < left + w && y >= top && y < top + h;
    canvas.title = tips.find(({ area }) => inside(area))?.tip ?? "";
  };
  const fits = (text, w, h) => h >= 12 && pen.measureText(text).width + 4 <= w;
  function text(words, x, y, fill = QUIET, align = "center") {
    Object.assign(pen, { fillStyle: fill, textAlign: align }).fillText(words, x, y);
  }
  function cell(area, fill, tip, label = "", ink = INK) {
    const [x, y, w, h] = area, [across, down] = [w, h].map((length) => (length > 5 ? 0.75 : 0));
    pen.fillStyle = fill;
    pen.fillRect(x + across, y + down, w - 2 * across, h - 2 * down);
    if (fits(label, w, h)) text(label, x + w / 2, y + h / 2 + 0.5, ink);
    tips.unshift({ area, tip });
  }
  return { pen, width, height, fits, text, cell };
}

/** Copies of a part show as diagonal stripes, which cannot be taken for cuts. */
function stripes(pen, ranks) {
  if (ranks.length === 1) return colour(ranks[0]);
  const count = 48, fill = pen.createLinearGradient(0, 0, 9 * count, 9 * count);
  for (let n = 0; n < count; n++) {
    for (const edge of [n, n + 1]) fill.addColorStop(edge / count, colour(ranks[n % ranks.length]));
  }
  return fill;
}

function drawCut(canvas, [rows, columns], boxes) {
  const { pen, width, height, cell } = surface(canvas);
  cell([0, 0, width, height], EMPTY, "padding");
  const across = width / columns, down = height / rows;
  for (const [top, left, bottom, right, holders, ranks] of boxes) {
    const area = [left * across, top * down, (right - left) * across, (bottom - top) * down];
    cell(area, stripes(pen, ranks), `rank ${holders}: rows ${top}:${bottom}, columns ${left}:${right}`, holders);
  }
}

/** Returns the places among `count` that get a label, at least `room` pixels apart. */
function ticks(count, pitch, room) {
  const every = 2 ** Math.max(0, Math.ceil(Math.log2(room / pitch)));
  return Array.from({ length: Math.ceil(count / every) }, (_, n) => n * every);
}

function drawRanks() {
  const bytes = plan.rankBytes, { width, height, fits, text, cell } = surface(byId("ranks"));
  const most = bytes.reduce((a, b) => Math.max(a, b)), least = bytes.reduce((a, b) => Math.min(a, b));
  const span = size(least) === size(most) ? size(most) : `${size(least)} to ${size(most)}`;
  byId("ranks-caption").textContent = `${span} of tensors on each of ${counted(bytes.length, "rank")}`;
  const pitch = width / bytes.length, floor = height - 18, bar = pitch > 8 ? Math.min(0.8 * pitch, 90) : pitch;
  bytes.forEach((value, rank) => {
    const tall = ((floor - 18) * value) / (most || 1), middle = (rank + 0.5) * pitch;
    const fill = pitch < 2 ? PALETTE[0] : colour(rank);
    cell([middle - bar / 2, floor - tall, bar, tall], fill, `rank ${rank}: ${size(value)}`);
    if (fits(size(value), pitch, 12)) text(size(value), middle, floor - tall - 8, INK);
  });
  for (const rank of ticks(bytes.length, pitch, 32)) {
    text(rank, Math.max(4, (rank + 0.5) * pitch), floor + 10);
  }
}

function drawTraffic() {
  const { matrix, source_ranks: sources, source_step: down, target_step: across } = plan.traffic;
  const { width, height, text, cell } = surface(byId("traffic"));
  const most = Math.max(...matrix.flat()), left = 36;
  const w = (width - left) / matrix[0].length, h = (height - 18) / matrix.length;
  const span = (n, step, count) => (step === 1 ? n : `${n * step}-${Math.min((n + 1) * step, count) - 1}`);
  const cells = down * across > 1 ? `, ${down} by ${across} to a cell` : "";
  byId("traffic-caption").textContent =
    `Source ranks down, target ranks across${cells}; the darkest is ${size(most)}`;
  matrix.forEach((row, source) => row.forEach((value, target) => {
    const share = value / (most || 1), fill = value ? `hsl(215 62% ${90 - 54 * share}%)` : EMPTY;
    const route = `${span(source, down, sources)} to ${span(target, across, plan.rankBytes.length)}`;
    const area = [left + target * w, source * h, w, h];
    cell(area, fill, `rank ${route}: ${size(value)}`, value ? size(value) : "", share > 0.6 ? "#fff" : INK);
  }));
  for (const n of ticks(matrix.length, h, 14)) {
    text(n * down, left - 6, Math.max(6, (n + 0.5) * h), QUIET, "right");
  }
  for (const n of ticks(matrix[0].length, w, 32)) text(n * across, left + (n + 0.5) * w, height - 8);
}

// Groups of like tensors

/** A line may not break inside a shape or a group of ranks. */
const unbroken = (text) =>
  text.replace("->", "\u2192").replace(/[{[].*?[}\]]/g, (list) => list.replaceAll(" ", "\u00a0"));

function addCut(parent, title, extent, { text, boxes }) {
  const figure = add(parent, "figure", "", extent[0] === 1 ? "strip" : "");
  const canvas = add(figure, "canvas"), caption = add(figure, "figcaption", "", "quiet");
  add(caption, "b", title);
  caption.append(` ${unbroken(text).replace(" (", "\n(")}`);
  return () => drawCut(canvas, extent, boxes);
}

function addVariant(parent, { title, rows }, place) {
  if (!rows.length) return void add(parent, "p", title, "done");
  const details = Object.assign(add(parent, "details"), { open: place === 0 });
  add(details, "summary", title);
  const table = add(details, "table"), head = add(table, "tr");
  for (const name of ["step", "rank groups", "slice", "received"]) add(head, "th", name);
  rows.forEach(([action, ...rest], n) => {
    const row = add(table, "tr");
    for (const text of [`${n + 1}. ${action}`, ...rest]) add(row, "td", unbroken(text));
  });
}

/** Returns the functions that draw the card's cuts, once it has its size. */
function addCard({ group, matches }) {
  const card = add(byId("groups"), "article", "", "panel");
  for (const pattern of group.patterns) add(card, "h3", pattern, "name");
  const more = group.morePatterns ? `and ${counted(group.morePatterns, "more name")}; ` : "";
  add(card, "p", more + group.summary, "quiet");
  if (matches) {
    const list = add(card, "ul", "", "matches name"), rest = matches.length - MATCHES_LISTED;
    for (const name of matches.slice(0, MATCHES_LISTED)) add(list, "li", name);
    if (rest > 0) add(list, "li", `and ${rest.toLocaleString("en")} more`, "quiet");
  }
  const change = add(card, "div", "", "change");
  const source = addCut(change, "Source", group.extent, group.source);
  add(change, "div", "\u2192", "arrow");
  const target = addCut(change, "Target", group.extent, group.target);
  const steps = add(change, "div", "", "steps");
  for (const note of group.notes) add(steps, "p", note, "note");
  group.variants.forEach((variant, place) => addVariant(steps, variant, place));
  return [source, target];
}

/** A name matches if it has the query's parts between stars, in their order, in any case. */
function matcher(query) {
  const parts = query.toLowerCase().split("*");
  return (name) => {
    const lower = name.toLowerCase();
    let from = 0;
    return parts.every((part) => {
      const at = lower.indexOf(part, from);
      from = at + part.length;
      return at >= 0;
    });
  };
}

let waiting = [], drawings = [];

function showMore() {
  const added = waiting.splice(0, GROUPS_AT_ONCE).flatMap(addCard);
  byId("more").hidden = !waiting.length;
  added.forEach((draw) => draw());
  drawings.push(...added);
}

function search() {
  const query = byId("search").value.trim(), wanted = matcher(query);
  waiting = plan.groups
    .map((group) => ({ group, matches: query ? group.names.filter(wanted) : null }))
    .filter(({ matches }) => !matches || matches.length);
  const tensors = waiting.reduce((sum, { group, matches }) => sum + (matches ?? group.names).length, 0);
  byId("found").textContent = `${counted(tensors, "tensor")} in ${counted(waiting.length, "group")}`;
  byId("groups").replaceChildren();
  drawings = [];
  showMore();
}

byId("route").textContent = `${plan.source} \u2192 ${plan.target}`;
byId("url").textContent = plan.url;
for (const [name, value] of plan.totals) {
  const tile = add(byId("totals"), "div");
  add(tile, "dt", name);
  add(tile, "dd", value);
}
byId("search").oninput = search;
byId("more").onclick = showMore;
onresize = () => [drawRanks, drawTraffic, ...drawings].forEach((draw) => draw());
search();
drawRanks();
drawTraffic();
