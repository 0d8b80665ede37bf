// Draws the rows and the time axis.

import {
  data,
  endOf,
  firstWhere,
  laneOf,
  lanes,
  path,
  spans,
  startOf,
  trackOf,
  tracks,
  wordsOf,
} from "./data.js";
import { showTime } from "./format.js";
import { colours, lookOfPipe, looks } from "./looks.js";
import { curveOf } from "./memory.js";
import { drawArrows, drawSelection } from "./overlay.js";
import { CHARACTER_WIDTH, clearCanvas, eachVisible, fill, pen, pixelsOf } from "./pen.js";
import { AXIS_HEIGHT, layout, nsPerPixel, timeAt, visibleRows, xOf, yOf } from "./rows.js";
import { found } from "./search.js";
import { state } from "./state.js";

/** @typedef {import("./rows.js").Row} Row */

const UNMEASURED = ["extrapolated", "uncalibrated", "estimated"];
const DIMMED = 0.25;
const PIXELS_BETWEEN_TICKS = 110;

/** @type {Map<number, number[]>} The stretches of the critical path in each track. */
const stretchesOfTrack = new Map();
for (let at = 0; at < path.span.length; at++) {
  if (path.gapName[at] < 0 && path.span[at] >= 0) {
    const track = trackOf(path.span[at]);
    const own = stretchesOfTrack.get(track) ?? [];
    stretchesOfTrack.set(track, own);
    own.push(at);
  }
}

export function draw() {
  clearCanvas();
  const rows = visibleRows();
  for (const row of rows) if (!row.isFixed) drawRow(row);
  fill("paper", 0, 0, layout.width, layout.fixedHeight);
  for (const row of rows) if (row.isFixed) drawRow(row);
  fill("line", 0, layout.fixedHeight - 1, layout.width, 1);
  drawAxis();
  if (state.showsArrows) drawArrows(rows);
  drawSelection();
}

function drawAxis() {
  const roomy = Math.max(nsPerPixel() * PIXELS_BETWEEN_TICKS, 1);
  const power = 10 ** Math.floor(Math.log10(roomy));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= roomy) ?? 10);
  pen.fillStyle = colours.faint;
  for (let ns = Math.ceil(state.from / step) * step; ns <= state.to; ns += step) {
    pen.fillRect(Math.round(xOf(ns)), 5, 1, AXIS_HEIGHT - 6);
    const text = ns ? showTime(ns, 12) : "0";
    const x = xOf(ns) + 4;
    if (x + pen.measureText(text).width <= layout.width) pen.fillText(text, x, AXIS_HEIGHT / 2);
  }
}

/** @param {Row} row */
function drawRow(row) {
  const y = yOf(row);
  const kind = lanes[row.lane]?.kind;
  if (!kind) {
    fill("stripe", 0, y, layout.width, row.height);
    fill("line", 0, y, layout.width, 1);
  }
  if (kind === "memory") drawMemory(row, y);
  if (kind === "path") drawPath(row, y);
  // The tracks of a folded row lie in bands, so that none covers another.
  const bands = Math.min(row.tracks.length, 4);
  const height = (row.height - 4) / bands;
  for (const [at, track] of row.tracks.entries()) {
    drawTrack(track, y + 2 + (at % bands) * height, height);
  }
  if (found.isOn && !kind && state.folded.has(row.group)) drawFoldedMatches(row, y);
}

/**
 * @param {number} track
 * @param {number} y
 * @param {number} height
 */
function drawTrack(track, y, height) {
  const pipeLook = lookOfPipe(lanes[laneOf(tracks[track][0])].name);
  const isDimmed = found.isOn || state.selection.kind === "finding";
  // Narrow spans of one look that touch are drawn as one rectangle, which is far quicker.
  const run = { look: "", from: 0, to: 0 };
  const endRun = () => run.look && drawBar(run.look, run.from, y, run.to - run.from, height);
  pen.globalAlpha = isDimmed ? DIMMED : 1;
  eachVisible(tracks[track], startOf, endOf, (span, x, width) => {
    const look = looks[spans.words[span]] || pipeLook;
    const [left, right] = [Math.floor(x), Math.floor(x) + Math.ceil(width)];
    if (width < 3 && look === run.look && left <= run.to) {
      run.to = right;
      return;
    }
    endRun();
    Object.assign(run, { look: width < 3 ? look : "", from: left, to: right });
    if (width >= 3) drawSpan(span, look, x, y, width, height);
  });
  endRun();
  pen.globalAlpha = 1;
  const stretches = state.showsPath && !isDimmed ? (stretchesOfTrack.get(track) ?? []) : [];
  pen.fillStyle = colours.critical;
  eachVisible(
    [0, stretches.length],
    (at) => path.start[stretches[at]],
    (at) => path.end[stretches[at]],
    (_, x, width) => pen.fillRect(x, y + height - 2, width, height > 10 ? 3 : 2),
  );
  eachMatch(tracks[track], (span, x, width) => {
    fill("match", x - 1.5, y - 1, width + 3, height + 2);
    drawSpan(span, looks[spans.words[span]] || pipeLook, x, y + 1, width, height - 2);
  });
  if (state.selection.kind === "finding") {
    for (const [, span] of data.findings[state.selection.values[0]].marks) {
      const [x, width] = pixelsOf(startOf(span), endOf(span));
      const look = looks[spans.words[span]] || pipeLook;
      if (trackOf(span) === track) drawSpan(span, look, x, y, width, height);
    }
  }
}

/**
 * @param {import("./data.js").Interval} someSpans The spans of one track.
 * @param {(span: number, x: number, width: number) => void} visit
 */
function eachMatch(someSpans, visit) {
  const { matches } = found;
  const [first, end] = someSpans.map((span) =>
    firstWhere(0, matches.length, (at) => matches[at] >= span),
  );
  eachVisible(
    [first, end],
    (at) => startOf(matches[at]),
    (at) => endOf(matches[at]),
    (at, x, width) => visit(matches[at], x, width),
  );
}

/**
 * A folded group also shows the matches in the lanes that it leaves out.
 * @param {Row} row
 * @param {number} y
 */
function drawFoldedMatches(row, y) {
  for (const { group, tracks: own } of lanes) {
    for (let track = own[0]; group === row.group && track < own[1]; track++) {
      if (row.tracks.includes(track)) continue;
      eachMatch(tracks[track], (_, x, width) => fill("match", x - 1, y + 1, width + 2, 4));
    }
  }
}

/**
 * @param {string} look
 * @param {number} x
 * @param {number} y
 * @param {number} width
 * @param {number} height
 */
function drawBar(look, x, y, width, height) {
  const inset = look === "wait" ? height * 0.35 : 0;
  fill(look, x, y + inset, width, height - 2 * inset);
}

/**
 * @param {number} span
 * @param {string} look
 * @param {number} x
 * @param {number} y
 * @param {number} width
 * @param {number} height
 */
function drawSpan(span, look, x, y, width, height) {
  const drawn = width > 3 ? width - 0.7 : width;
  drawBar(look, x, y, drawn, height);
  const collective = look === "collective" ? data.collectives[span] : undefined;
  const waiting = collective ? collective.waiting + collective.absentWait : 0;
  const paleWidth = waiting ? Math.min(xOf(startOf(span) + waiting) - x, drawn) : 0;
  if (paleWidth > 0) {
    const alpha = pen.globalAlpha;
    pen.globalAlpha = 0.6 * alpha;
    fill("paper", x, y, paleWidth, height);
    pen.globalAlpha = alpha;
  }
  if (width > 28 && height > 12 && look !== "wait") {
    const { name, basis } = wordsOf(span);
    const label = UNMEASURED.includes(basis) ? `${name} ?` : name;
    const fits = Math.floor((width - 6) / CHARACTER_WIDTH);
    const isPale = look === "host" || look === "blocked" || paleWidth > 20;
    pen.fillStyle = isPale ? colours.ink : "#fff";
    const text = label.length > fits ? `${label.slice(0, fits - 1)}…` : label;
    pen.fillText(text, Math.max(x, layout.left) + 4, y + height / 2);
  }
}

/**
 * @param {Row} row
 * @param {number} y
 */
function drawPath(row, y) {
  eachVisible(
    lanes[row.lane].items,
    (at) => path.start[at],
    (at) => path.end[at],
    (at, x, width) => {
      const span = path.span[at];
      const isGap = path.gapName[at] >= 0 || span < 0;
      const look = isGap
        ? "wait"
        : looks[spans.words[span]] || lookOfPipe(lanes[laneOf(span)].name);
      fill(look, x, y + 3, width, row.height - 7);
    },
  );
}

/**
 * Each pixel shows the most that was in use during it, so that no peak is too short to be seen.
 * @param {Row} row
 * @param {number} y
 */
function drawMemory(row, y) {
  const curve = curveOf(row.lane);
  const right = Math.ceil(xOf(state.to));
  pen.fillStyle = colours.memory;
  let [runFrom, runHeight] = [layout.left, 0];
  for (let x = layout.left; x <= right; x++) {
    const bytes = x < right ? curve.mostBetween(timeAt(x), timeAt(x + 1)) : 0;
    const height = Math.ceil((bytes / (curve.peak || 1)) * (row.height - 5));
    if (height !== runHeight) {
      pen.fillRect(runFrom, y + row.height - 2 - runHeight, x - runFrom, runHeight);
      [runFrom, runHeight] = [x, height];
    }
  }
}
