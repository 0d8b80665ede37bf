// The colour of each kind of span, which follows the theme.

import { words } from "./data.js";

/** @type {Record<string, string | undefined>} */
const LOOK_OF_KIND = {
  kernel: "kernel",
  copy: "copy",
  fill: "copy",
  collective: "collective",
  step: "collective",
  host: "host",
  callback: "host",
  blocked: "blocked",
  range: "range",
  mark: "critical",
};
/** @type {Record<string, string | undefined>} */
const LOOK_OF_PIPE = {
  mte1: "copy",
  mte2: "copy",
  v: "kernel",
  m: "kernel",
  mte3: "store",
  fix: "store",
};
export const LEGEND = [
  ["kernel", "kernel, or a pipe's compute"],
  ["copy", "copy, or a pipe's load"],
  ["store", "a pipe's store"],
  ["collective", "collective"],
  ["host", "host"],
  ["blocked", "blocked host"],
  ["wait", "wait"],
  ["range", "range"],
  ["critical", "critical path"],
];

/** The look of each entry of `words`. That of a pipe's span comes from its lane. */
export const looks = words.map(({ kind }) => LOOK_OF_KIND[kind] ?? (kind === "pipe" ? "" : "wait"));

/** @param {string} laneName Such as "vector0.mte2". */
export const pipeOf = (laneName) => laneName.slice(laneName.lastIndexOf(".") + 1);
/** @param {string} laneName */
export const lookOfPipe = (laneName) => LOOK_OF_PIPE[pipeOf(laneName)] ?? "range";

/** @type {Record<string, string>} */
export const colours = {};

export function readColours() {
  const style = getComputedStyle(document.body);
  const others = ["paper", "ink", "faint", "line", "stripe", "accent", "memory", "match"];
  for (const name of [...LEGEND.map(([look]) => look), ...others]) {
    colours[name] = style.getPropertyValue(`--${name}`);
  }
}
