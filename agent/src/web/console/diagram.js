// Draws boxes and the arrows between them, in layers: across the page where that fits, and otherwise down it.

import { fill, h, svg } from "./dom.js";

/** @typedef {{ from: string, to: string, line: SVGPathElement, label?: HTMLElement }} Arrow */
/**
 * A box, or a place that is kept free for an arrow that passes through a layer.
 * @typedef {{ element?: HTMLElement, layer: number, before: Spot[], after: Spot[], along: number, across: number,
 *   length: number, breadth: number }} Spot
 */

const LAYER_GAP = 80;
const BOX_GAP = 18;
const PASSAGE = 14;
/** Below this, text is too small to read, and the diagram scrolls instead. */
const SMALLEST_SCALE = 0.72;

/** @type {(layer: number, element?: HTMLElement) => Spot} */
const spot = (layer, element) => ({
  element,
  layer,
  before: [],
  after: [],
  along: 0,
  across: 0,
  length: 0,
  breadth: 0,
});

/** @type {(spots: Spot[], otherwise: number) => number} */
const middleOf = (spots, otherwise) =>
  spots.length ? spots.reduce((sum, { across }) => sum + across, 0) / spots.length : otherwise;

/**
 * Gives the layers, and each arrow's way through them.
 * @param {Map<string, HTMLElement>} boxes
 * @param {Arrow[]} arrows
 */
function stratify(boxes, arrows) {
  const spots = new Map([...boxes].map(([id, element]) => [id, spot(0, element)]));
  const ends = arrows.map(({ from, to }) => /** @type {[Spot, Spot]} */ ([spots.get(from), spots.get(to)]));
  for (let round = 0, hasMoved = true; hasMoved && round < spots.size; round++) {
    hasMoved = false;
    for (const [from, to] of ends) {
      hasMoved ||= to.layer <= from.layer;
      to.layer = Math.max(to.layer, from.layer + 1);
    }
  }
  const ways = ends.map(([from, to]) => {
    const passages = Array.from({ length: to.layer - from.layer - 1 }, (_, step) => spot(from.layer + step + 1));
    const way = [from, ...passages, to];
    way.slice(1).forEach((next, at) => {
      next.before.push(way[at]);
      way[at].after.push(next);
    });
    return way;
  });
  /** @type {Spot[][]} */
  const layers = [];
  for (const one of new Set([...spots.values(), ...ways.flat()])) {
    layers[one.layer] ??= [];
    layers[one.layer].push(one);
  }
  return { layers, ways };
}

/**
 * Puts each spot as near its wish as its neighbours allow.
 * @param {Spot[]} layer
 * @param {(spot: Spot) => number} wishOf
 */
function settle(layer, wishOf) {
  const wishes = layer.map((one) => ({ one, wish: wishOf(one) })).sort((a, b) => a.wish - b.wish);
  let [free, drift] = [-Infinity, 0];
  for (const { one, wish } of wishes) {
    one.across = Math.max(wish, free + one.breadth / 2);
    free = one.across + one.breadth / 2 + BOX_GAP;
    drift += (one.across - wish) / layer.length;
  }
  for (const one of layer) one.across -= drift;
}

/**
 * Gives the width and the height.
 * @param {Spot[][]} layers
 * @param {boolean} goesDown
 */
function arrange(layers, goesDown) {
  let along = 0;
  for (const layer of layers) {
    for (const one of layer) {
      const size = one.element ? [one.element.offsetWidth, one.element.offsetHeight] : [PASSAGE, PASSAGE];
      [one.length, one.breadth] = goesDown ? size.reverse() : size;
      one.along = along;
    }
    const longest = Math.max(...layer.map((one) => one.length));
    for (const passage of layer.filter((one) => !one.element)) passage.length = longest;
    along += longest + LAYER_GAP;
    settle(layer, (one) => middleOf(one.before, 0));
  }
  for (const layer of layers.toReversed()) settle(layer, (one) => middleOf(one.after, one.across));
  for (const layer of layers) settle(layer, (one) => middleOf(one.before, one.across));
  const all = layers.flat();
  const edge = Math.min(...all.map((one) => one.across - one.breadth / 2));
  for (const one of all) one.across -= edge;
  const size = [along - LAYER_GAP, Math.max(...all.map((one) => one.across + one.breadth / 2))];
  return goesDown ? size.reverse() : size;
}

/**
 * @param {Spot[]} way
 * @param {(along: number, across: number) => number[]} point
 */
function curve(way, point) {
  const legs = way.slice(1).map((to, at) => {
    const [from, bend] = [way[at], to.along - LAYER_GAP / 2];
    const start = `${at ? "L" : "M"}${point(from.along + from.length, from.across)}`;
    const turn = `C${point(bend, from.across)} ${point(bend, to.across)} ${point(to.along - 2, to.across)}`;
    return `${start} L${point(to.along - LAYER_GAP, from.across)} ${turn}`;
  });
  return legs.join(" ");
}

/** @type {(element: HTMLElement, at: number[]) => void} */
const place = (element, [left, top]) => void Object.assign(element.style, { left: `${left}px`, top: `${top}px` });

/** @param {string} kind */
export const line = (kind = "") => svg("path", { class: `arrow ${kind}`, "marker-end": "url(#arrowhead)" });

/**
 * `frame` must be in the page. The diagram follows its width from then on.
 * @param {HTMLElement} frame
 * @param {Map<string, HTMLElement>} boxes
 * @param {Arrow[]} arrows
 */
export function drawDiagram(frame, boxes, arrows) {
  const head = { id: "arrowhead", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 8, markerHeight: 8 };
  const marker = svg(
    "marker",
    { ...head, orient: "auto", markerUnits: "userSpaceOnUse" },
    svg("path", { d: "M0 0L8 4L0 8z" }),
  );
  const lines = svg(
    "svg",
    { "aria-hidden": "true" },
    marker,
    arrows.map((arrow) => arrow.line),
  );
  const inTabOrder = [...boxes].map(([id, box]) => [box, arrows.map((arrow) => arrow.from === id && arrow.label)]);
  const canvas = h("div", { class: "canvas" }, lines, inTabOrder);

  fill(frame, h("div", { class: "diagram" }, canvas));
  const { layers, ways } = stratify(boxes, arrows);
  const layOut = () => {
    const room = frame.clientWidth - 8;
    const [[across], [down]] = [arrange(layers, false), arrange(layers, true)];
    const goesDown = across * SMALLEST_SCALE > room && down < across;
    const [width, height] = arrange(layers, goesDown);
    /** @type {(along: number, across: number) => number[]} */
    const point = (along, across) => (goesDown ? [across, along] : [along, across]);
    for (const one of layers.flat())
      if (one.element) place(one.element, point(one.along, one.across - one.breadth / 2));
    arrows.forEach(({ line, label }, at) => {
      const [from, to] = ways[at];
      line.setAttribute("d", curve(ways[at], point));
      if (label) place(label, point(to.along - LAYER_GAP / 2 - 3, (from.across + to.across) / 2));
    });
    const zoom = Math.max(SMALLEST_SCALE, Math.min(1, room / width));
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px`, zoom });
  };
  layOut();
  const observer = new ResizeObserver(() =>
    canvas.isConnected ? requestAnimationFrame(layOut) : observer.disconnect(),
  );
  for (const watched of [frame, ...boxes.values()]) observer.observe(watched);
}
