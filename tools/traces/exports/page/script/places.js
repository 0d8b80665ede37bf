// Where a selection lies, and how to bring it into view.

import { data, endOf, gaps, laneOf, laneOfItem, lanes, path, startOf, trackOf } from "./data.js";
import { layout, MOST_TRACKS, measure, nsPerPixel, rowOf } from "./rows.js";
import { changed, select, show, state } from "./state.js";

/**
 * Returns the spans that a selection points at, each with a label that may be empty.
 * @param {import("./state.js").Selection} selection
 * @returns {[string, number][]}
 */
export function markedSpans({ kind, values }) {
  if (kind === "finding") return data.findings[values[0]].marks;
  if (kind === "stretch") {
    const span = path.span[values[0]];
    return span >= 0 && path.gapName[values[0]] < 0 ? [["", span]] : [];
  }
  return kind === "span" || kind === "pair" ? values.map((span) => ["", span]) : [];
}

/**
 * @param {import("./state.js").Selection} selection
 * @returns {import("./data.js").Interval | null}
 */
export function timesOf(selection) {
  const [first, second] = selection.values;
  if (selection.kind === "area") return [first, second];
  if (selection.kind === "memory") return [second, second];
  if (selection.kind === "gap") return [gaps.start[first], gaps.end[first]];
  if (selection.kind === "stretch") return [path.start[first], path.end[first]];
  const marked = markedSpans(selection).map(([, span]) => span);
  return marked.length ? [Math.min(...marked.map(startOf)), Math.max(...marked.map(endOf))] : null;
}

/**
 * Returns the time between two spans. If they overlap, its end comes before its start.
 * @param {number[]} pair
 * @returns {import("./data.js").Interval}
 */
export const between = (pair) => [Math.min(...pair.map(endOf)), Math.max(...pair.map(startOf))];

/** @typedef {"zoom" | "pan" | "keep"} Scaling "pan" zooms only to what is too small to see. */

/**
 * Selects something, and shows it.
 * @param {string} kind
 * @param {number[]} values
 * @param {Scaling} how
 */
export function goTo(kind, values, how = "pan") {
  select(kind, ...values);
  const marked = markedSpans(state.selection).map(([, span]) => span);
  if (kind === "stretch" && path.span[values[0]] >= 0) marked.push(path.span[values[0]]);
  for (const span of marked) uncover(laneOf(span), trackOf(span));
  const lane =
    kind === "gap" ? laneOfItem("stream", values[0]) : kind === "memory" ? values[0] : -1;
  if (lane >= 0) uncover(lane, 0);
  changed("rows");
  for (const span of marked.reverse()) scrollTo(rowOf(span));
  if (lane >= 0) scrollTo(layout.rows.find((row) => row.lane === lane));
  const times = timesOf(state.selection);
  if (times) bringIntoView(...times, how);
}

/**
 * @param {number} lane
 * @param {number} track
 */
export function uncover(lane, track) {
  state.hidden.delete(lane);
  if (!state.pinned.has(lane)) state.folded.delete(lanes[lane].group);
  const [first, end] = lanes[lane].tracks;
  if (end - first > MOST_TRACKS && track >= first + MOST_TRACKS - 1) state.opened.add(lane);
}

/** @param {import("./rows.js").Row | undefined} row */
export function scrollTo(row, toTheTop = false) {
  if (!row || row.isFixed) return;
  measure();
  const highest = row.offset - layout.fixedHeight;
  const lowest = row.offset + row.height - layout.height;
  if (toTheTop) state.top = highest;
  else if (state.top > highest) state.top = highest - 2 * row.height;
  else if (state.top < lowest) state.top = lowest + 2 * row.height;
  changed("view");
}

const SMALLEST_SEEN_PIXELS = 3;
const MARGIN_OF_AN_INSTANT_NS = 2000;

/**
 * @param {number} from
 * @param {number} to
 * @param {Scaling} how
 */
export function bringIntoView(from, to, how) {
  const length = to - from;
  const shown = state.to - state.from;
  const isUnseen = length > 0 && length < SMALLEST_SEEN_PIXELS * nsPerPixel();
  if (how === "zoom" || (how === "pan" && isUnseen)) {
    const margin = how === "zoom" ? length || MARGIN_OF_AN_INSTANT_NS : 15 * length;
    show(from - margin, to + margin);
  } else if (length > shown && (from > state.to || to < state.from)) {
    show(from - length / 4, to + length / 4);
  } else if (length <= shown && (from < state.from || to > state.to)) {
    show((from + to - shown) / 2, (from + to + shown) / 2);
  }
}

/**
 * Returns the stretch of the critical path that a selection is, or -1.
 * @param {import("./state.js").Selection} selection
 */
export function stretchOf({ kind, values: [index] }) {
  if (kind === "stretch") return index;
  if (kind !== "span") return -1;
  const collective = data.collectives[index];
  if (collective) return collective.stretch;
  for (let at = 0; at < path.span.length; at++) {
    if (path.span[at] === index && path.gapName[at] < 0) return at;
  }
  return -1;
}

/**
 * Returns the stretch next to the selection. If that is off the path, it is the path's first or last.
 * @param {1 | -1} direction
 */
export function nextStretch(direction) {
  const at = stretchOf(state.selection);
  const [first, end] = lanes[laneOfItem("path", Math.max(at, 0))]?.items ?? [0, 0];
  const next = at >= 0 ? at + direction : direction > 0 ? first : end - 1;
  return next >= first && next < end ? next : -1;
}

/** @param {1 | -1} direction */
export function stepAlongPath(direction) {
  const next = nextStretch(direction);
  if (next >= 0) goTo("stretch", [next]);
}
