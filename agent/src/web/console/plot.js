// A plot of a few series over time, read by pointer or by arrow keys.

import { fill, h, svg } from "./dom.js";
import { stamp } from "./format.js";

const COLOURS = 8;
const [WIDTH, HEIGHT] = [1000, 100];

/**
 * The least round number that is not below `most`.
 * @param {number} most
 * @param {number} thousand 1024 for bytes.
 */
function roundUp(most, thousand) {
  const prefix = thousand ** Math.floor(Math.log(most) / Math.log(thousand));
  const unit = prefix * 10 ** Math.floor(Math.log10(most / prefix));
  return unit * ([1, 2, 4, 6, 8].find((factor) => factor * unit >= most) ?? 10);
}

export class Plot {
  /** @type {Plots} */
  plots = { step_seconds: 1, end: "", series: [] };
  points = 1;
  /** How many steps before the end the reader points, if anywhere. @type {number | null} */
  back = null;
  scale = h("div", { class: "scale" });
  times = h("div", { class: "times" });
  cursor = h("div", { class: "cursor" });
  legend = h("ul", { class: "legend" });
  when = h("small");

  /**
   * @param {string} title
   * @param {(value: number) => string} format
   */
  constructor(title, format, thousand = 1000) {
    this.thousand = thousand;
    this.format = format;
    this.lines = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" });
    /** @param {PointerEvent} event */
    const pointermove = (event) => {
      const { right, width } = area.getBoundingClientRect();
      this.point(Math.round(((right - event.clientX) / width) * this.points));
    };
    /** @param {KeyboardEvent} event */
    const keydown = (event) => {
      const step = { ArrowLeft: 1, ArrowRight: -1 }[event.key];
      if (step) this.point((this.back ?? 0) + step);
    };
    const leave = () => this.point(null);
    const reading = {
      tabindex: 0,
      role: "img",
      "aria-label": title,
      pointermove,
      keydown,
      pointerleave: leave,
      blur: leave,
    };
    const area = h("div", { class: "area", ...reading }, this.lines, this.cursor);
    const plot = h("div", { class: "plot" }, this.scale, area, this.times);
    this.element = h("section", { class: "card" }, h("h2", {}, title, this.when), plot, this.legend);
  }

  /** @param {number} back */
  timeAt(back) {
    return stamp(Date.parse(this.plots.end) - back * this.plots.step_seconds * 1000);
  }

  /** @param {Plots} plots */
  show(plots) {
    this.plots = plots;
    this.points = Math.max(15, ...plots.series.map(({ values }) => values.length - 1));
    const top = roundUp(Math.max(...plots.series.map(({ values }) => Math.max(...values)), 0) || 2, this.thousand);
    const paths = plots.series.map(({ values }, at) => {
      const left = (/** @type {number} */ index) => WIDTH - ((values.length - 1 - index) / this.points) * WIDTH;
      const way = values.map((value, index) => `${left(index)},${HEIGHT - (value / top) * HEIGHT}`).join(" ");
      const under = `${left(0)},${HEIGHT} ${way} ${WIDTH},${HEIGHT}`;
      return svg(
        "g",
        { class: `colour-${at % COLOURS}` },
        svg("polygon", { points: under }),
        svg("polyline", { points: way }),
      );
    });
    fill(this.lines, paths);
    fill(
      this.scale,
      [top, top / 2, 0].map((value) => h("span", {}, this.format(value))),
    );
    const hasPoints = plots.series.some(({ values }) => values.length);
    const clock = (/** @type {number} */ back) => this.timeAt(back).slice(11, plots.step_seconds < 10 ? 19 : 16);
    const waiting = h("span", {}, `A point is added every ${plots.step_seconds} seconds`);
    fill(this.times, hasPoints ? [this.points, this.points / 2, 0].map((back) => h("span", {}, clock(back))) : waiting);
    this.point(this.back);
  }

  /** @param {number | null} back */
  point(back) {
    this.back = back === null ? null : Math.max(0, Math.min(this.points, back));
    this.cursor.hidden = this.back === null;
    this.cursor.style.right = `${((this.back ?? 0) / this.points) * 100}%`;
    fill(this.when, this.back !== null && this.timeAt(this.back).slice(0, 19));
    const entries = this.plots.series.map(({ name, values }, at) => {
      const value = values.at(-1 - (this.back ?? 0));
      return h(
        "li",
        { class: `colour-${at % COLOURS}` },
        name,
        h("strong", {}, value === undefined ? "–" : this.format(value)),
      );
    });
    fill(this.legend, entries);
  }
}
