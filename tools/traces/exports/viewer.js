"use strict";
// Names reach the page only through textContent and fillText, so none is ever markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { spans, texts, rows } = data;
const [canvas, scroller] = [byId("canvas"), byId("scroller")];
const pen = canvas.getContext("2d");
const [LEFT, AXIS, ROW, MEMORY] = [132, 34, 22, 44];
const MOST_ARROWS = 300;
const LOOKS = {
  kernel: "kernel", pipe: "kernel", copy: "copy", fill: "copy", collective: "collective",
  step: "collective", host: "host", callback: "host", range: "range", mark: "critical",
};
const view = { from: 0, to: 1, selected: -1, found: null };
const rowOf = new Int32Array(spans.start.length);
rows.forEach(([, , first, last], row) => rowOf.fill(row, first, last));
const onPath = new Uint8Array(spans.start.length);
for (const [, , span, isGap] of data.critical) if (!isGap) onPath[span] = 1;

const endOf = (i) => spans.start[i] + spans.duration[i];
const nameOf = (i) => texts[spans.name[i]];
const isGuess = (i) => ["extrapolated", "uncalibrated", "estimated"].includes(texts[spans.basis[i]]);
const width = () => scroller.clientWidth;
const nsPerPixel = () => (view.to - view.from) / Math.max(width() - LEFT - 8, 1);
const timeAt = (x) => view.from + (x - LEFT) * nsPerPixel();
const rowsTop = () => AXIS + MEMORY * data.memory.length;
const yOf = (row) => rowsTop() + row * ROW - scroller.scrollTop;
let colours = {};

function inUnits(value, base, units, digits) {
  const power = Math.floor(Math.log(Math.abs(value) || 1) / Math.log(base) + 1e-9);
  const at = Math.max(Math.min(power, units.length - 1), 0);
  return `${+(value / base ** at).toPrecision(digits)} ${units[at]}`;
}
const showTime = (ns, digits = 4) => inUnits(ns, 1000, ["ns", "us", "ms", "s"], digits);
const showBytes = (bytes) => inUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB"], 3);

/** The first index in [low, high) for which `isPast` holds, given that it then goes on holding. */
function search(low, high, isPast) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** Visits about one interval for each pixel, so that drawing costs the same for any trace. */
function eachVisible(first, last, start, end, visit) {
  const step = nsPerPixel();
  let i = search(first, last, (at) => end(at) >= view.from);
  while (i < last && start(i) <= view.to) {
    const x = Math.max((start(i) - view.from) / step, -1);
    const right = Math.min((end(i) - view.from) / step, width());
    visit(i, LEFT + x, Math.max(right - x, 1));
    const covered = view.from + (Math.floor(right) + 1) * step;
    i = search(i + 1, last, (at) => end(at) >= covered);
  }
}

function drawSpan(i, x, length, y) {
  const look = LOOKS[texts[spans.kind[i]]] ?? "wait";
  const inset = look === "wait" ? 7 : 2;
  if (length < 3) [x, length] = [Math.floor(x), Math.ceil(length)]; // whole pixels are far quicker
  pen.globalAlpha = view.found && !view.found.has[i] ? 0.15 : 1;
  pen.fillStyle = colours[look];
  pen.fillRect(x, y + inset, length > 3 ? length - 0.7 : length, ROW - 2 * inset);
  if (onPath[i] && byId("critical").checked) {
    pen.fillStyle = colours.critical;
    pen.fillRect(x, y + ROW - 4, length, 3);
  }
  if (length > 28 && look !== "wait") {
    const label = nameOf(i) + (isGuess(i) ? " ?" : "");
    const fits = Math.floor((length - 6) / 6.7);
    pen.fillStyle = look === "host" ? colours.ink : "#fff";
    pen.fillText(label.length > fits ? `${label.slice(0, fits - 1)}…` : label, x + 4, y + 14);
  }
  pen.globalAlpha = 1;
}

function drawArrow(source, target, strong) {
  const at = (ns) => Math.max(Math.min(LEFT + (ns - view.from) / nsPerPixel(), 1e4), -1e4);
  const arrives = Math.min(Math.max(endOf(source), spans.start[target]), endOf(target));
  const [x1, y1] = [at(Math.min(endOf(source), arrives)), yOf(rowOf[source]) + ROW / 2];
  const [x2, y2] = [at(arrives), yOf(rowOf[target]) + ROW / 2];
  const angle = Math.atan2(y2 - y1, x2 - x1);
  pen.strokeStyle = pen.fillStyle = colours.ink;
  pen.globalAlpha = strong ? 1 : 0.45;
  pen.setLineDash(spans.inferred[target] ? [4, 3] : []);
  pen.beginPath();
  pen.moveTo(x1, y1);
  pen.lineTo(x2, y2);
  pen.stroke();
  pen.beginPath();
  pen.moveTo(x2, y2);
  for (const turn of [-0.4, 0.4]) {
    pen.lineTo(x2 - 7 * Math.cos(angle + turn), y2 - 7 * Math.sin(angle + turn));
  }
  pen.fill();
  pen.setLineDash([]);
  pen.globalAlpha = 1;
}

function drawRows(height) {
  const first = Math.floor(scroller.scrollTop / ROW);
  const shown = rows.slice(first, first + Math.ceil(height / ROW));
  const arrows = [];
  shown.forEach(([, kind, low, high], at) => {
    const y = yOf(first + at);
    pen.fillStyle = kind === "host" ? colours.stripe : colours.paper;
    pen.fillRect(LEFT, y, width(), ROW);
    eachVisible(low, high, (i) => spans.start[i], endOf, (i, x, length) => {
      drawSpan(i, x, length, y);
      if (kind !== "stream" || length < 3) return;
      for (const need of spans.needs[i]) if (rows[rowOf[need]][1] === "stream") arrows.push([need, i]);
    });
  });
  if (byId("arrows").checked && arrows.length <= MOST_ARROWS) {
    for (const [source, target] of arrows) drawArrow(source, target, false);
  }
  const i = view.selected;
  if (i >= 0) {
    for (const need of spans.needs[i]) drawArrow(need, i, true);
    for (const next of view.dependants) drawArrow(i, next, true);
    pen.strokeStyle = colours.ink;
    eachVisible(i, i + 1, (at) => spans.start[at], endOf, (_, x, length) =>
      pen.strokeRect(x - 1, yOf(rowOf[i]) + 1, length + 2, ROW - 2));
  }
  pen.fillStyle = colours.paper;
  pen.fillRect(0, 0, LEFT, height);
  shown.forEach(([name], at) => {
    const repeats = at && shown[at - 1][0] === name;
    pen.fillStyle = colours.ink;
    if (!repeats) pen.fillText(name.length > 17 ? `${name.slice(0, 16)}…` : name, 12, yOf(first + at) + 15);
  });
}

function drawMemory([device, points], top) {
  const peak = (points.peak ??= points.reduce((most, [, bytes]) => Math.max(most, bytes), 1));
  const until = (i) => points[i + 1]?.[0] ?? data.extent[1];
  pen.fillStyle = colours.memory;
  eachVisible(0, points.length, (i) => points[i][0], until, (i, x, length) => {
    const height = (points[i][1] / peak) * (MEMORY - 8);
    pen.fillRect(Math.floor(x), top + MEMORY - 4 - height, Math.ceil(length) + 1, height);
  });
  pen.fillStyle = colours.ink;
  pen.fillText(data.memory.length > 1 ? `${device}:memory` : "memory", 12, top + 18);
  pen.fillStyle = colours.faint;
  pen.fillText(`peak ${showBytes(peak)}`, 12, top + 33);
}

function drawTop() {
  pen.fillStyle = colours.paper;
  pen.fillRect(0, 0, width(), rowsTop());
  data.memory.forEach((curve, at) => drawMemory(curve, AXIS + at * MEMORY));
  const roomy = Math.max(nsPerPixel() * 110, 1);
  const power = 10 ** Math.floor(Math.log10(roomy));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= roomy);
  pen.fillStyle = colours.faint;
  for (let ns = Math.ceil(view.from / step) * step; ns <= view.to; ns += step) {
    const x = LEFT + (ns - view.from) / nsPerPixel();
    pen.fillRect(x, 6, 1, 14);
    pen.fillText(ns ? showTime(ns, 12) : "0", x + 4, 17);
  }
  if (!byId("critical").checked) return;
  const path = data.critical;
  pen.fillText("critical path", 12, 30);
  eachVisible(0, path.length, (i) => path[i][0], (i) => path[i][1], (i, x, length) => {
    pen.fillStyle = colours[path[i][3] ? "wait" : LOOKS[texts[spans.kind[path[i][2]]]] ?? "wait"];
    pen.fillRect(x, 23, length, 8);
  });
}

function draw() {
  const [height, ratio] = [scroller.clientHeight, window.devicePixelRatio];
  const style = getComputedStyle(document.body);
  const names = [...Object.values(LOOKS), "wait", "paper", "ink", "faint", "stripe", "critical", "memory"];
  colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
  byId("spacer").style.height = `${Math.max(rowsTop() + rows.length * ROW, height)}px`;
  Object.assign(canvas, { width: width() * ratio, height: height * ratio });
  Object.assign(canvas.style, { width: `${width()}px`, height: `${height}px` });
  pen.scale(ratio, ratio);
  pen.font = "11px ui-monospace, monospace";
  drawRows(height);
  drawTop();
}

let drawing = 0;
function redraw() {
  cancelAnimationFrame(drawing);
  drawing = requestAnimationFrame(draw);
}

function show(from, to) {
  const [first, last] = data.extent;
  const length = Math.min(Math.max(to - from, 10), Math.max(last - first, 10));
  view.from = Math.max(Math.min(from, last - length), first);
  view.to = view.from + length;
  redraw();
}
const zoom = (ns, by) => show(ns - (ns - view.from) * by, ns + (view.to - ns) * by);
const pan = (pixels) => show(view.from + pixels * nsPerPixel(), view.to + pixels * nsPerPixel());

function make(tag, text, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }, properties));
}

function reveal(i) {
  const margin = Math.max(spans.duration[i], 1000) * 3;
  const hidden = endOf(i) < view.from || spans.start[i] > view.to;
  if (hidden || spans.duration[i] < 3 * nsPerPixel()) show(spans.start[i] - margin, endOf(i) + margin);
  const y = yOf(rowOf[i]);
  if (y < rowsTop() || y > scroller.clientHeight - ROW) scroller.scrollTop = rowOf[i] * ROW - ROW;
  select(i);
}

function select(i) {
  const panel = byId("details");
  view.selected = i;
  view.dependants = [];
  panel.replaceChildren();
  redraw();
  if (i < 0) return showHelp(panel);
  spans.needs.forEach((needs, at) => {
    if (view.dependants.length < MOST_ARROWS && needs.includes(i)) view.dependants.push(at);
  });
  make("h2", `${nameOf(i)} (${texts[spans.kind[i]]} on ${rows[rowOf[i]][0]})`, panel);
  const [list, site, basis] = [make("dl", "", panel), data.sites[spans.site[i]], texts[spans.basis[i]]];
  const facts = {
    time: `${showTime(spans.duration[i])}${basis && `, ${basis}`}, from ${showTime(spans.start[i], 9)}`,
    line: site && `${site[1]}  ${site[2]}`,
    shapes: texts[spans.detail[i]],
    queued: spans.queued[i] && `${showTime(spans.queued[i])} earlier`,
    "waited for": texts[spans.cause[i]] + (spans.inferred[i] ? " (inferred)" : ""),
    "critical path": onPath[i] && "yes",
  };
  for (const [name, value] of Object.entries(facts)) {
    if (value) [make("dt", name, list), make("dd", value, list)];
  }
  for (const need of spans.needs[i].slice(0, 20)) {
    make("dt", "after", list);
    const label = `${nameOf(need)} on ${rows[rowOf[need]][0]}`;
    make("button", label, make("dd", "", list), { onclick: () => reveal(need) });
  }
}

function showHelp(panel) {
  const key = make("p", "", panel);
  for (const look of ["kernel", "copy", "collective", "host", "wait", "range", "critical"]) {
    make("span", look, key, { className: "key" }).style.borderColor = `var(--${look})`;
  }
  const help = "Click a span for its details. Scroll to zoom, drag to pan, or use W, A, S and D. "
    + "In the search box, Enter goes to the next match. "
    + "A ? marks a time with no measurement on this chip, and a dashed arrow is inferred.";
  make("p", help, panel, { className: "faint" });
}

function find(matches) {
  const has = Uint8Array.from(spans.start, (_, i) => matches(i));
  const list = [...has.keys()].filter((i) => has[i]).sort((a, b) => spans.start[a] - spans.start[b]);
  view.found = { has, list, at: -1 };
  byId("matches").textContent = `${list.length} found`;
  redraw();
}

function nextMatch(by) {
  const found = view.found;
  if (!found?.list.length) return;
  found.at = (Math.max(found.at, by > 0 ? -1 : 0) + by + found.list.length) % found.list.length;
  byId("matches").textContent = `${found.at + 1} of ${found.list.length}`;
  reveal(found.list[found.at]);
}

byId("search").oninput = ({ target }) => {
  const query = target.value.toLowerCase();
  const inName = texts.map((text) => text.toLowerCase().includes(query));
  const inLine = data.sites.map((site) => !!site?.slice(1).join(" ").toLowerCase().includes(query));
  find((i) => inName[spans.name[i]] || inLine[spans.site[i]]);
  if (!query) [view.found, byId("matches").textContent] = [null, ""];
};
byId("search").onkeydown = ({ key, shiftKey }) => {
  if (key === "Enter") nextMatch(shiftKey ? -1 : 1);
};
byId("fit").onclick = () => show(...data.window);
byId("critical").onchange = byId("arrows").onchange = scroller.onscroll = window.onresize = redraw;

canvas.addEventListener("wheel", (event) => {
  if (event.offsetX < LEFT) return; // over the names, the wheel scrolls the lanes
  event.preventDefault();
  if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
  else zoom(timeAt(event.offsetX), Math.exp(event.deltaY / (event.deltaMode ? 12 : 400)));
}, { passive: false });

canvas.onpointerdown = (down) => {
  let travelled = 0;
  canvas.setPointerCapture(down.pointerId);
  canvas.onpointermove = ({ movementX, movementY }) => {
    travelled += Math.abs(movementX) + Math.abs(movementY);
    scroller.scrollTop -= movementY;
    pan(-movementX);
  };
  canvas.onpointerup = canvas.onpointercancel = () => {
    canvas.onpointermove = null;
    if (travelled < 4) select(spanAt(down.offsetX, down.offsetY));
  };
};

function spanAt(x, y) {
  const row = rows[Math.floor((y - rowsTop() + scroller.scrollTop) / ROW)];
  if (!row || x < LEFT || y < rowsTop()) return -1;
  const [ns, near] = [timeAt(x), 3 * nsPerPixel()];
  const i = search(row[2], row[3], (at) => endOf(at) >= ns);
  if (i < row[3] && spans.start[i] <= ns + near) return i;
  return i > row[2] && endOf(i - 1) >= ns - near ? i - 1 : -1;
}

document.onkeydown = ({ key, target, ctrlKey, metaKey }) => {
  if (target === byId("search") || ctrlKey || metaKey) return;
  const middle = (view.from + view.to) / 2;
  ({
    w: () => zoom(middle, 0.7), s: () => zoom(middle, 1 / 0.7), a: () => pan(-100), d: () => pan(100),
    escape: () => select(-1),
  })[key.toLowerCase()]?.();
};

const count = data.findings.length;
make("h2", count ? `Findings (${count})` : "No findings are in this trace", byId("findings"));
for (const finding of data.findings) {
  const onclick = () => {
    find((i) => finding.sites.includes(data.sites[spans.site[i]]?.[0]));
    nextMatch(1);
  };
  make("button", finding.text, byId("findings"), { className: `finding ${finding.severity}`, onclick });
}
for (const note of data.notes) make("p", note, byId("findings"), { className: "faint" });
show(...data.window);
select(-1);
