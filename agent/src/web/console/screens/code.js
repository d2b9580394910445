// A plain text area, with colours, line numbers and mistakes drawn behind it.

import { fill, h, prose } from "../dom.js";

const TOKENS = /("(?:[^"\\]|\\.)*"|'[^']*')|((?<=^|\s)#.*)|([\w.-]+(?=:(?:\s|$)))/;
const TOKEN_CLASSES = ["", "string", "comment", "key"];

/** @param {string} text */
const coloured = (text) =>
  text.split(TOKENS).map((part, at) => (part && at % 4 ? h("span", { class: TOKEN_CLASSES[at % 4] }, part) : part));

/**
 * @param {string} text
 * @param {Remark | undefined} remark
 */
function drawLine(text, remark) {
  if (!remark) return h("div", {}, coloured(text));
  const before = [...text].slice(0, remark.column - 1).join("");
  const [, word, after] = text.slice(before.length).match(/^([^\s,:}]*)(.*)$/s) ?? [];
  return h("div", { class: remark.severity }, coloured(before), h("mark", {}, word), coloured(after));
}

export class CodeEditor {
  /** @type {Remark[]} */
  remarks = [];
  lines = h("div", { class: "lines", "aria-hidden": "true" });
  /** The remark on the line that the caret is in, or else the first, just below its line. */
  bubble = h("p", { hidden: true });

  /**
   * @param {string} text
   * @param {boolean} readonly
   * @param {() => void} onInput
   */
  constructor(text, readonly, onInput) {
    const input = () => {
      this.mark([]);
      onInput();
    };
    const plain = {
      spellcheck: "false",
      autocapitalize: "off",
      autocomplete: "off",
      "aria-label": "The flow, in YAML",
    };
    const moved = () => this.explain();
    this.area = h("textarea", {
      ...plain,
      readonly,
      input,
      click: moved,
      keyup: moved,
      keydown: (event) => this.indent(event),
    });
    this.area.value = text;
    this.element = h("div", { class: "code" }, this.lines, this.area, this.bubble);
    this.mark([]);
  }

  get text() {
    return this.area.value;
  }

  /** @param {Remark[]} remarks */
  mark(remarks) {
    this.remarks = remarks;
    const lines = this.text.split("\n").map((text, at) =>
      drawLine(
        text,
        remarks.find(({ line }) => line === at + 1),
      ),
    );
    fill(this.lines, lines);
    this.explain();
  }

  explain() {
    const caretLine = this.text.slice(0, this.area.selectionStart).split("\n").length;
    const remark =
      this.remarks.find(({ line }) => line === caretLine) ?? this.remarks.find((it) => it.severity === "error");
    const line = remark && this.lines.children[remark.line - 1];
    this.bubble.hidden = !line;
    if (!remark || !(line instanceof HTMLElement)) return;
    fill(this.bubble, prose(remark.message), remark.help && h("small", {}, prose(remark.help))).className =
      `bubble ${remark.severity}`;
    this.bubble.style.top = `${line.offsetTop + line.offsetHeight}px`;
  }

  /** @param {Remark} remark */
  goTo({ line, column }) {
    const lines = this.text.split("\n");
    const before = [...lines.slice(0, line - 1), [...(lines[line - 1] ?? "")].slice(0, column - 1).join("")];
    this.area.setSelectionRange(before.join("\n").length, before.join("\n").length);
    this.area.focus();
    this.lines.children[line - 1]?.scrollIntoView({ block: "center" });
    this.explain();
  }

  /**
   * A new line starts under the last. Tab is left alone, so that it still leaves the editor.
   * @param {KeyboardEvent} event
   */
  indent(event) {
    if (event.key !== "Enter" || event.isComposing || this.area.readOnly) return;
    const line = this.text.slice(0, this.area.selectionStart).split("\n").at(-1) ?? "";
    // Unlike setting the value, this keeps the browser's undo.
    if (document.execCommand("insertText", false, `\n${line.match(/^ */)}${line.endsWith(":") ? "  " : ""}`))
      event.preventDefault();
  }
}
