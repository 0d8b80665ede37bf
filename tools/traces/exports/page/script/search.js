// Finds spans by their names, shapes and operators, or if none matches, by their lines.

import { spans, startOf, words } from "./data.js";
import { byId, inputById, showTime } from "./format.js";
import { goTo } from "./places.js";
import { changed, onChange, state } from "./state.js";

export const found = {
  isOn: false,
  /** The matching spans, in the order of their indexes. */
  matches: /** @type {number[]} */ ([]),
  /** The same in order of time, once the user steps through them. */
  byTime: /** @type {number[] | null} */ (null),
  at: -1,
  totalNs: 0,
};

function findMatches() {
  const query = state.search.trim().toLowerCase();
  /** @param {string[]} texts */
  const has = (...texts) => texts.some((text) => text.toLowerCase().includes(query));
  // A task's name is often in its line too, which would make every call of that line a match.
  const byName = words.map(({ name, shapes, operator }) => has(name, shapes, operator));
  const isMatch = byName.includes(true)
    ? byName
    : words.map(({ line, source }) => has(line, source));
  Object.assign(found, { isOn: query !== "", matches: [], byTime: null, at: -1, totalNs: 0 });
  for (let span = 0; found.isOn && span < spans.start.length; span++) {
    if (isMatch[spans.words[span]]) {
      found.matches.push(span);
      found.totalNs += spans.duration[span];
    }
  }
  inputById("search").value = state.search;
  showCount();
}

function showCount() {
  const count = found.matches.length;
  const position = found.at < 0 ? `${count} found` : `${found.at + 1} of ${count}`;
  const total = count ? `, ${showTime(found.totalNs)} in all` : "";
  byId("matches").textContent = found.isOn ? position + total : "";
}

/** @param {string} text */
export function searchFor(text) {
  state.search = text;
  changed("search");
}

/** @param {1 | -1} direction */
export function nextMatch(direction) {
  const count = found.matches.length;
  if (!count) return;
  found.byTime ??= [...found.matches].sort((a, b) => startOf(a) - startOf(b));
  found.at = (Math.max(found.at, direction > 0 ? -1 : 0) + direction + count) % count;
  showCount();
  goTo("span", [found.byTime[found.at]], "zoom");
}

onChange("search", findMatches);
