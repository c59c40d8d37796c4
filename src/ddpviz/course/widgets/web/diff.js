// A loop with a fix applied. Each line starts with "+", "-" or a space.
import { fill, fold, h, prose } from "../../../views/web/dom.js";

const CONTEXT = 2;
const KINDS = { "+": ["ins", ".good", "+"], "-": ["del", ".bad", "−"], " ": ["span", "", ""] };

export function drawLine(line) {
  const [tag, tone, sign] = KINDS[line[0]];
  const text = line.slice(1);
  // A line that wraps goes on under its own indentation.
  const style = `--indent: ${text.search(/\S|$/)}`;
  return h(`.code-line${tone}`, h("span.sign", sign), h(`${tag}.text`, { style }, text.trimStart() || " "));
}

/** With no change of its own, it opens on the lines that `other`, a diff of the same loop, changes. */
export function drawDiff({ diff, helpers, otherName }, other) {
  if (!diff.length) return null;
  const edited = diff.flatMap((line, at) => (line[0] === " " ? [] : [at]));
  const centres = edited.length ? edited : touchedBy(other?.diff ?? []);
  const isNear = (at) => !centres.length || centres.some((centre) => Math.abs(centre - at) <= CONTEXT);
  const lines = h(".code");
  const toggle = h("button.quiet", { type: "button", onclick: () => show(toggle.ariaExpanded !== "true") });
  function show(whole) {
    const gap = (at) => (at === 0 || isNear(at - 1)) && h(".gap.muted", { "aria-hidden": "true" }, "⋯");
    fill(lines, diff.map((line, at) => (whole || isNear(at) ? drawLine(line) : gap(at))));
    toggle.ariaExpanded = whole;
    fill(toggle, whole ? "Show less" : "Show the whole loop");
  }
  show(false);
  toggle.hidden = diff.every((_, at) => isNear(at));
  const caption = h("span.muted", edited.length ? "The change, as it ran" : "The loop, unchanged");
  const source = h(".code", helpers.trimEnd().split("\n").map((line) => drawLine(` ${line}`)));
  const note = otherName ? h("p.other-name.muted", prose(otherName)) : null;
  return [h(".caption", caption, toggle), lines, helpers ? fold("The helper that it calls", source) : null, note];
}

/** The positions, in the unchanged loop, of the lines that a diff removes or inserts before. */
function touchedBy(diff) {
  let at = 0;
  return diff.flatMap((line) => (line[0] === "+" ? [at] : line[0] === "-" ? [at++] : (at++, [])));
}
