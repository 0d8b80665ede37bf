// What the user has chosen to see. The page's address holds all of it, so a view can be shared.

import { data, gaps, lanes, path, spans } from "./data.js";

/**
 * What is selected. The values of each kind are:
 * - span, gap, stretch, finding: its index
 * - pair: two spans
 * - area: a start and an end, then its lanes, or none for all
 * - memory: a lane and a time
 * - none, keys: nothing
 * @typedef {{kind: string, values: number[]}} Selection
 */

const MOST_OPEN_GROUPS = 4;
const SHORTEST_VIEW_NS = 10;

/** Pipes start folded, unless they are all that there is. So do all but the first of many ranks. */
function foldedAtFirst() {
  const kinds = data.groups.map((_, group) => lanes.find((lane) => lane.group === group)?.kind);
  const others = kinds.filter((kind) => kind !== "pipe").length;
  return [...kinds.keys()].filter((group) =>
    kinds[group] === "pipe" ? others > 0 : others > MOST_OPEN_GROUPS && group > 0,
  );
}

export const state = {
  from: 0,
  to: 1,
  /** How far the lanes are scrolled, in pixels. */
  top: 0,
  /** @type {Selection} */
  selection: { kind: "none", values: [] },
  search: "",
  showsArrows: true,
  showsPath: true,
  /** Groups. */
  folded: new Set(foldedAtFirst()),
  /** Lanes. A deep lane shows all its tracks only if it is opened. */
  opened: /** @type {Set<number>} */ (new Set()),
  hidden: /** @type {Set<number>} */ (new Set()),
  pinned: /** @type {Set<number>} */ (new Set()),
};

/** @typedef {"view" | "rows" | "selection" | "search"} Topic */

/** @type {Record<Topic, (() => void)[]>} */
const listeners = { view: [], rows: [], selection: [], search: [] };

/**
 * @param {Topic} topic
 * @param {() => void} listener
 */
export function onChange(topic, listener) {
  listeners[topic].push(listener);
}

/**
 * Any change is also one of the view.
 * @param {Topic} topic
 */
export function changed(topic) {
  for (const listener of listeners[topic]) listener();
  if (topic !== "view") changed("view");
}

/**
 * @param {string} kind
 * @param {number[]} values
 */
export function select(kind, ...values) {
  state.selection = { kind, values };
  changed("selection");
}

/**
 * @param {number} from
 * @param {number} to
 */
export function show(from, to) {
  const [first, last] = data.extent;
  const whole = Math.max(last - first, SHORTEST_VIEW_NS);
  const length = Math.min(Math.max(to - from, SHORTEST_VIEW_NS), whole);
  state.from = Math.max(Math.min(from, last - length), first);
  state.to = state.from + length;
  changed("view");
}

/**
 * @param {number} ns The time that stays in its place.
 * @param {number} factor
 */
export function zoom(ns, factor) {
  show(ns - (ns - state.from) * factor, ns + (state.to - ns) * factor);
}

/**
 * @param {Set<number>} set
 * @param {number} value
 */
export function toggle(set, value) {
  if (!set.delete(value)) set.add(value);
  changed("rows");
}

const SETS = /** @type {const} */ (["folded", "opened", "hidden", "pinned"]);

export function address() {
  const { kind, values } = state.selection;
  return `#${new URLSearchParams({
    from: String(Math.round(state.from)),
    to: String(Math.round(state.to)),
    top: String(Math.round(state.top)),
    select: [kind, ...values].join("_"),
    search: state.search,
    arrows: String(Number(state.showsArrows)),
    path: String(Number(state.showsPath)),
    ...Object.fromEntries(SETS.map((name) => [name, [...state[name]].join("_")])),
  })}`;
}

/**
 * An address may have been edited, or made for another trace. What does not fit is left out.
 * @param {string} hash
 */
export function restore(hash) {
  const found = new URLSearchParams(hash.slice(1));
  for (const name of SETS) {
    const texts = found.get(name)?.split("_").filter(Boolean);
    const count = name === "folded" ? data.groups.length : lanes.length;
    if (texts) state[name] = new Set(texts.map(Number).filter((at) => isIndex(at, count)));
  }
  state.search = found.get("search") ?? "";
  state.showsArrows = found.get("arrows") !== "0";
  state.showsPath = found.get("path") !== "0";
  state.top = Number(found.get("top")) || 0;
  const [from, to] = ["from", "to"].map((name) => Number(found.get(name) ?? Number.NaN));
  const [kind, ...texts] = (found.get("select") ?? "").split("_");
  const values = texts.map(Number);
  state.selection = fits(kind, values) ? { kind, values } : { kind: "none", values: [] };
  if (from < to && Number.isFinite(to - from)) show(from, to);
  else show(...data.window);
  for (const topic of /** @type {Topic[]} */ (["rows", "search", "selection"])) changed(topic);
}

/**
 * @param {number} value
 * @param {number} count
 */
function isIndex(value, count) {
  return Number.isInteger(value) && value >= 0 && value < count;
}

/**
 * @param {string} kind
 * @param {number[]} values
 */
function fits(kind, [first, second, ...rest]) {
  const spanCount = spans.start.length;
  const checks = new Map([
    ["span", isIndex(first, spanCount)],
    ["pair", isIndex(first, spanCount) && isIndex(second, spanCount)],
    ["gap", isIndex(first, gaps.start.length)],
    ["stretch", isIndex(first, path.start.length)],
    ["finding", isIndex(first, data.findings.length)],
    ["memory", Boolean(lanes[first]?.memory) && Number.isFinite(second)],
    ["area", first <= second && rest.every((lane) => isIndex(lane, lanes.length))],
  ]);
  return checks.get(kind) ?? false;
}
