// The keyboard. details.js has the list that the user sees.

import { data, endOf, gaps, startOf, trackOf, tracks } from "./data.js";
import { byId } from "./format.js";
import { bringIntoView, goTo, markedSpans, stepAlongPath, timesOf } from "./places.js";
import { nearestSpan } from "./pointer.js";
import { layout, rowOf, visibleRows } from "./rows.js";
import { nextMatch, searchFor } from "./search.js";
import { select, show, state, zoom } from "./state.js";

const ZOOM_STEP = 0.7;
const PAN_SHARE = 0.1;

/** Returns the span that the arrow keys move from. */
function currentSpan() {
  const { kind, values } = state.selection;
  return kind === "gap" ? gaps.next[values[0]] : markedSpans(state.selection).at(-1)?.[1];
}

function selectFirstInView() {
  const rows = visibleRows().filter((row) => row.tracks.length);
  if (rows.length) goTo("span", [nearestSpan(rows[0].tracks, state.from).span]);
}

/**
 * @param {1 | -1} direction
 * @param {boolean} measures Whether the span that was selected first stays selected.
 */
function moveAlong(direction, measures) {
  const span = currentSpan();
  if (span === undefined) return selectFirstInView();
  const [first, end] = tracks[trackOf(span)];
  const isGapBefore = state.selection.kind === "gap" && direction > 0;
  const next = isGapBefore ? span : span + direction;
  if (next < first || next >= end) return;
  const anchor = markedSpans(state.selection).at(0)?.[1] ?? span;
  if (measures && anchor !== next) goTo("pair", [anchor, next]);
  else goTo("span", [next], "keep");
}

/** @param {1 | -1} direction */
function moveAcross(direction) {
  const span = currentSpan();
  const from = span === undefined ? undefined : rowOf(span);
  if (span === undefined || !from) return selectFirstInView();
  const rows = layout.rows.filter((row) => row.tracks.length || row === from);
  const row = rows[rows.indexOf(from) + direction];
  const middle = (Math.max(startOf(span), state.from) + Math.min(endOf(span), state.to)) / 2;
  if (row) goTo("span", [nearestSpan(row.tracks, middle).span], "keep");
}

/** @param {number} factor */
function zoomOnSelection(factor) {
  const [from, to] = timesOf(state.selection) ?? [state.from, state.to];
  const middle = (from + to) / 2;
  zoom(middle >= state.from && middle <= state.to ? middle : (state.from + state.to) / 2, factor);
}

/** @param {1 | -1} direction */
function pan(direction) {
  const ns = direction * PAN_SHARE * (state.to - state.from);
  show(state.from + ns, state.to + ns);
}

/** @type {Record<string, ((withShift: boolean) => void) | undefined>} */
const ACTIONS = {
  arrowleft: (withShift) => moveAlong(-1, withShift),
  arrowright: (withShift) => moveAlong(1, withShift),
  arrowup: () => moveAcross(-1),
  arrowdown: () => moveAcross(1),
  ",": () => stepAlongPath(-1),
  ".": () => stepAlongPath(1),
  w: () => zoomOnSelection(ZOOM_STEP),
  s: () => zoomOnSelection(1 / ZOOM_STEP),
  a: () => pan(-1),
  d: () => pan(1),
  f: () => bringIntoView(...(timesOf(state.selection) ?? data.window), "zoom"),
  0: () => show(...data.window),
  "/": () => byId("search").focus(),
  "?": () => select("keys"),
  escape: () => (state.selection.kind === "none" ? searchFor("") : select("none")),
};

/** @param {KeyboardEvent} event */
function pressKey(event) {
  const key = event.key.toLowerCase();
  const target = /** @type {HTMLElement} */ (event.target);
  if (target.id === "search") {
    if (key === "enter") nextMatch(event.shiftKey ? -1 : 1);
    if (key === "escape") {
      event.preventDefault(); // Chromium would empty the box, and send no input event.
      byId("scroller").focus();
    }
    return;
  }
  // The panel, the splitter and the list of steps have their own uses for the arrows.
  const keepsArrows = target.closest("footer, #splitter, select") && key.startsWith("arrow");
  const action = ACTIONS[key];
  if (!action || keepsArrows || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action(event.shiftKey);
}

export function listenToKeys() {
  document.onkeydown = pressKey;
}
