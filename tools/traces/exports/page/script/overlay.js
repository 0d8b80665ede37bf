// Draws what lies over the rows: arrows, and the marks of the selection.

import {
  childrenOf,
  data,
  endOf,
  gaps,
  laneOf,
  laneOfItem,
  lanes,
  needsOf,
  spans,
  startOf,
  tracks,
  waitersOf,
  wordsOf,
} from "./data.js";
import { showTime } from "./format.js";
import { colours } from "./looks.js";
import { drawArrow, drawTag, eachVisible, fill, pen, pixelsOf } from "./pen.js";
import { between, markedSpans, timesOf } from "./places.js";
import { AXIS_HEIGHT, layout, rowOf, visibleRows, xOf, yOf } from "./rows.js";
import { onChange, state } from "./state.js";

/** @typedef {import("./rows.js").Row} Row */

const MOST_ARROWS = 100;
const FAR_PIXELS = 1e4;

/** @type {[number, number][]} The arrows of the selected span, each from one span to another. */
let selectedArrows = [];

onChange("selection", () => {
  const marked = state.selection.kind === "finding" ? [] : markedSpans(state.selection);
  selectedArrows = marked.length === 1 ? arrowsOf(marked[0][1]).slice(0, MOST_ARROWS) : [];
});

/**
 * A task has no arrows to its own pipes or parts, which are simply inside it.
 * @param {number} span
 * @returns {[number, number][]}
 */
function arrowsOf(span) {
  /** @param {number} each */
  const isCall = (each) => each >= 0 && lanes[laneOf(each)].kind === "host";
  const sources = [...needsOf(span), ...[spans.parent[span]].filter(isCall)];
  const last = data.collectives[span]?.last ?? span;
  if (last !== span) sources.push(last);
  const targets = [...waitersOf(span), ...(isCall(span) ? childrenOf(span) : [])];
  return [
    ...sources.map((each) => /** @type {[number, number]} */ ([each, span])),
    ...targets.map((each) => /** @type {[number, number]} */ ([span, each])),
  ];
}

/**
 * Draws the selected span's arrows, or with none selected, those between streams if they are few.
 * @param {Row[]} rows
 */
export function drawArrows(rows) {
  /** @type {[number, number][]} */
  const arrows = [];
  for (const row of state.selection.kind === "none" ? rows : []) {
    for (const track of lanes[row.lane]?.kind === "stream" ? row.tracks : []) {
      eachVisible(tracks[track], startOf, endOf, (span, _, width) => {
        if (width < 3 || wordsOf(span).kind !== "wait") return;
        for (const need of needsOf(span)) arrows.push([need, span]);
      });
    }
  }
  pen.save();
  pen.beginPath();
  pen.rect(layout.left, state.pinned.size ? AXIS_HEIGHT : layout.fixedHeight, 1e5, 1e5);
  pen.clip();
  pen.globalAlpha = 0.45;
  if (arrows.length <= MOST_ARROWS) for (const arrow of arrows) drawLink(...arrow);
  pen.globalAlpha = 1;
  for (const arrow of selectedArrows) drawLink(...arrow);
  pen.restore();
}

/**
 * @param {number} source
 * @param {number} target
 */
function drawLink(source, target) {
  const [from, to] = [rowOf(source), rowOf(target)];
  if (!from || !to) return;
  const isArrival = data.collectives[target]?.last === source;
  const leaves = isArrival ? startOf(source) : endOf(source);
  const arrives = Math.min(Math.max(leaves, startOf(target)), endOf(target));
  /** @param {number} ns */
  const near = (ns) => Math.max(Math.min(xOf(ns), FAR_PIXELS), -FAR_PIXELS);
  drawArrow(
    [near(Math.min(leaves, arrives)), yOf(from) + from.height / 2],
    [near(arrives), yOf(to) + to.height / 2],
    wordsOf(target).inferred,
  );
}

export function drawSelection() {
  const { kind, values } = state.selection;
  const times = timesOf(state.selection);
  if (!times) return;
  if (kind === "area") drawInterval(times, values.slice(2));
  if (kind === "pair") drawInterval(between(values), []);
  if (kind === "memory") fill("accent", xOf(times[0]), AXIS_HEIGHT, 1, layout.height);
  if (kind === "gap" || kind === "stretch") {
    const lane = laneOfItem(kind === "gap" ? "stream" : "path", values[0]);
    const row = layout.rows.find((each) => each.lane === lane);
    drawFrame(row, times, "");
    const blamed = kind === "gap" ? gaps.blamed[values[0]] : -1;
    if (blamed >= 0) drawFrame(rowOf(blamed), [startOf(blamed), endOf(blamed)], "cause");
  }
  for (const [label, span] of markedSpans(state.selection)) {
    drawFrame(rowOf(span), [startOf(span), endOf(span)], label);
  }
}

/**
 * @param {Row | undefined} row
 * @param {import("./data.js").Interval} times
 * @param {string} label
 */
function drawFrame(row, times, label) {
  if (!row || (!row.isFixed && yOf(row) < layout.fixedHeight - 2)) return;
  if (times[1] < state.from || times[0] > state.to) return;
  const [x, width] = pixelsOf(...times);
  pen.strokeStyle = colours.accent;
  pen.lineWidth = 2;
  pen.strokeRect(x - 1, yOf(row) + 1, width + 2, row.height - 2);
  pen.lineWidth = 1;
  if (label) drawTag(label, x + width + 3, yOf(row) + 2);
}

/**
 * @param {import("./data.js").Interval} times
 * @param {number[]} someLanes None stands for all.
 */
function drawInterval(times, someLanes) {
  const [from, to] = [Math.min(...times), Math.max(...times)];
  if (to < state.from || from > state.to) return;
  const [x, width] = pixelsOf(from, to);
  pen.globalAlpha = 0.14;
  if (!someLanes.length) fill("accent", x, 0, width, layout.height);
  const groups = new Set(someLanes.map((lane) => lanes[lane].group));
  for (const row of visibleRows()) {
    const isFolded = row.lane < 0 && state.folded.has(row.group) && groups.has(row.group);
    if (isFolded || someLanes.includes(row.lane)) fill("accent", x, yOf(row), width, row.height);
  }
  pen.globalAlpha = 1;
  for (const edge of [x, x + width]) fill("accent", edge, 0, 1, layout.height);
  drawTag(showTime(to - from), x + width / 2 - 28, 3);
}
