// The pieces that the details of all kinds of selection share.

import { fullName, laneOf, wordsOf } from "./data.js";
import { button, make } from "./format.js";
import { goTo } from "./places.js";

const MOST_LINKS = 8;

/** @param {number} span */
export function linkTo(span) {
  const text = `${wordsOf(span).name} on ${fullName(laneOf(span))}`;
  return button("link", () => goTo("span", [span]), text);
}

/**
 * @param {string} name
 * @param {number[]} someSpans
 * @returns {import("./format.js").Fact[]}
 */
export function linkFacts(name, someSpans) {
  const more = someSpans.length - MOST_LINKS;
  /** @type {(Node | string)[]} */
  const values = someSpans.slice(0, MOST_LINKS).map(linkTo);
  if (more > 0) values.push(`and ${more} more`);
  return values.map((value, at) => [at ? "" : name, value]);
}

/** @param {number} span */
export function lineOf(span) {
  const { line, source } = wordsOf(span);
  return line && make("code", "", `${line}  ${source}`.trim());
}

/**
 * Returns a fix, with a button that copies it. Where copying is forbidden, it is left selected.
 * @param {string} fix
 */
export function copyable(fix) {
  const text = make("code", "", fix);
  const copy = button(
    "",
    async () => {
      getSelection()?.selectAllChildren(text);
      try {
        await navigator.clipboard.writeText(fix);
        copy.textContent = "Copied";
      } catch {
        copy.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
      }
    },
    "Copy",
  );
  return make("span", "", text, " ", copy);
}
