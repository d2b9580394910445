// The lines in which two texts differ.

import { empty, h } from "./dom.js";

/** @typedef {[sign: "-" | "+" | " ", text: string]} Line */

const CONTEXT = 2;
/** Past this many pairs of lines, the part that differs is shown as replaced whole. */
const MOST_PAIRS = 4e6;

/** @type {(sign: Line[0], texts: string[]) => Line[]} */
const signed = (sign, texts) => texts.map((text) => [sign, text]);

/**
 * By their longest common subsequence.
 * @param {string[]} old
 * @param {string[]} now
 */
function align(old, now) {
  /** @type {Line[]} */
  const lines = [];
  let [i, j] = [0, 0];
  if (old.length * now.length <= MOST_PAIRS) {
    const common = Array.from({ length: old.length + 1 }, () => new Uint16Array(now.length + 1));
    for (let a = old.length - 1; a >= 0; a--) {
      for (let b = now.length - 1; b >= 0; b--) {
        common[a][b] = old[a] === now[b] ? common[a + 1][b + 1] + 1 : Math.max(common[a + 1][b], common[a][b + 1]);
      }
    }
    while (i < old.length && j < now.length) {
      if (old[i] === now[j]) {
        lines.push([" ", old[i++]]);
        j++;
      } else lines.push(common[i + 1][j] >= common[i][j + 1] ? ["-", old[i++]] : ["+", now[j++]]);
    }
  }
  return [...lines, ...signed("-", old.slice(i)), ...signed("+", now.slice(j))];
}

/** @param {Line} line */
export const diffLine = ([sign, text]) =>
  h(sign === "-" ? "del" : sign === "+" ? "ins" : "span", {}, `${sign} ${text}`);

/**
 * @param {string} before
 * @param {string} after
 */
export function diff(before, after) {
  const [old, now] = [before, after].map((text) => text.trimEnd().split(/\r?\n/));
  const shorter = Math.min(old.length, now.length);
  let [start, end] = [0, 0];
  while (start < shorter && old[start] === now[start]) start++;
  while (start + end < shorter && old.at(-1 - end) === now.at(-1 - end)) end++;
  const middle = align(old.slice(start, old.length - end), now.slice(start, now.length - end));
  if (!middle.length) return empty("This is the running flow.");
  const lines = [...signed(" ", old.slice(0, start)), ...middle, ...signed(" ", old.slice(old.length - end))];
  const isShown = lines.map((_, at) =>
    lines.slice(Math.max(0, at - CONTEXT), at + CONTEXT + 1).some(([sign]) => sign !== " "),
  );
  const shown = lines.map((line, at) =>
    isShown[at] ? diffLine(line) : isShown[at - 1] && h("span", { class: "muted" }, "  ⋯"),
  );
  return h("pre", { class: "diff" }, shown);
}
