// Numbers as text, and small pieces of the page. Names enter the page only as text, never as markup.

/**
 * @param {number} value
 * @param {number} base
 * @param {string[]} units
 * @param {number} digits
 */
function inUnits(value, base, units, digits) {
  const power = Math.floor(Math.log(Math.abs(value) || 1) / Math.log(base) + 1e-9);
  const at = Math.max(Math.min(power, units.length - 1), 0);
  return `${+(value / base ** at).toPrecision(digits)} ${units[at]}`;
}

/** @param {number} ns */
export const showTime = (ns, digits = 4) =>
  inUnits(Math.round(ns), 1000, ["ns", "us", "ms", "s"], digits);
/** @param {number} bytes */
export const showBytes = (bytes) => inUnits(bytes, 1024, ["B", "KiB", "MiB", "GiB"], 4);
/** @param {number} share */
export const showShare = (share) =>
  share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id */
export const inputById = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string} className
 * @param {() => void} action
 * @param {(Node | string)[]} children
 */
export function button(className, action, ...children) {
  return Object.assign(make("button", className, ...children), { type: "button", onclick: action });
}

/** @typedef {[string, Node | string | false | undefined]} Fact A name, and a value if it has one. */

/** @param {Fact[]} facts */
export function factList(facts) {
  const shown = facts.flatMap(([name, value]) =>
    value ? [make("dt", "", name), make("dd", "", value)] : [],
  );
  return make("dl", "", ...shown);
}

/** @typedef {{title: string, show?: (value: number) => string}} TableColumn */

const MOST_TABLE_ROWS = 200;

/**
 * Returns a table that a click on a heading sorts. It starts sorted by one column, largest first.
 * @param {TableColumn[]} columns
 * @param {(string | number)[][]} rows
 * @param {number} firstSortedBy
 */
export function sortableTable(columns, rows, firstSortedBy) {
  const body = make("tbody", "");
  const headings = columns.map(({ title }, at) =>
    make(
      "th",
      "",
      button("", () => sortBy(at), title),
    ),
  );

  /** @param {number} column */
  function sortBy(column) {
    const before = headings[column].ariaSort;
    const rises = before ? before === "descending" : !columns[column].show;
    for (const [at, heading] of headings.entries()) {
      heading.ariaSort = at !== column ? null : rises ? "ascending" : "descending";
      const mark = at !== column ? "" : rises ? " ▴" : " ▾";
      heading.children[0].textContent = columns[at].title + mark;
    }
    const sign = rises ? 1 : -1;
    rows.sort((a, b) => sign * (Number(a[column] > b[column]) - Number(a[column] < b[column])));
    const lines = rows.slice(0, MOST_TABLE_ROWS).map((row) => {
      const texts = row.map((value, at) => columns[at].show?.(Number(value)) ?? String(value));
      return make("tr", "", ...texts.map((text) => make("td", "", text)));
    });
    const more = rows.length - lines.length;
    if (more) lines.push(make("tr", "faint", make("td", "", `and ${more} more`)));
    body.replaceChildren(...lines);
  }

  sortBy(firstSortedBy);
  return make("table", "", make("thead", "", make("tr", "", ...headings)), body);
}
