// The left half of the panel: the findings, and what explain or diff found. Each leads to its place.

import { data } from "./data.js";
import { button, byId, make } from "./format.js";
import { goTo } from "./places.js";
import { searchFor } from "./search.js";

/** @param {import("./data.js").Item} item */
function itemOf({ text, figure, place, search }) {
  const parts = [make("span", "", text), make("span", "figure", figure)];
  if (place) return button("item", () => goTo(...place), ...parts);
  return search ? button("item", () => searchFor(search), ...parts) : make("div", "item", ...parts);
}

export function showOverview() {
  const findings = data.findings.map(({ severity, text }, index) =>
    button(`item finding ${severity}`, () => goTo("finding", [index], "zoom"), text.split("\n")[0]),
  );
  byId("findings").append(
    ...(findings.length ? [make("h2", "", `Findings (${findings.length})`), ...findings] : []),
    ...data.overview.flatMap(({ title, items }) => [make("h2", "", title), ...items.map(itemOf)]),
    ...data.notes.map((note) => make("p", "faint", note)),
  );
}
