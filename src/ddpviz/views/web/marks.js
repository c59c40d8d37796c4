// The marks that every picture shares, so that a counter, a rank and a write look the same in all of them.
import { ICONS, h, icon } from "./dom.js";

const BOLT = "M10 .5L3 9h4.5L6 15.5 13 7H8.5z";
const HITS = { broken: "bad", wrong: "warn", harmless: "good" };
export const SIGNS = {
  ...ICONS,
  broadcast: "M8 2v4M3 13V6h10v7M8 6v7M1.5 11.5L3 13l1.5-1.5M6.5 11.5L8 13l1.5-1.5M11.5 11.5L13 13l1.5-1.5",
  exchange: "M5 13V3M2.5 5.5L5 3l2.5 2.5M11 3v10M8.5 10.5L11 13l2.5-2.5",
  waits: "M4 2h8M4 14h8M5 2v2l6 8v2M11 2v2l-6 8v2",
  none: "M4 8h8",
};

export function drawCounter(text, bumped) {
  return h(bumped ? "span.counter.bumped" : "span.counter", text);
}

export function drawValue(text, changed) {
  return h(changed ? "span.value.changed" : "span.value", h("span", text));
}

/** A write, by what it did to a saved tensor: "broken", "wrong" or "harmless". */
export function drawHit(fate) {
  return h(`span.hit.is-${fate}.${HITS[fate]}`, fate === "broken" && icon(BOLT));
}

export function drawRank(rank) {
  return h(`strong.rank.r${rank % 8}`, `rank ${rank}`);
}

/** The tag of a saved tensor. It is drawn as overwritten from step `hit`. */
export function drawSaved({ version, hit, fate }, clock) {
  const text = `v${version} saved`;
  const overwritten = hit !== undefined && h(`span.saved.${fate === "broken" ? "bad" : "warn"}`, drawHit(fate), text);
  return [clock.during(0, hit, h("span.saved.good", text)), overwritten && clock.during(hit, null, overwritten)];
}

/** Backward's check of a saved tensor, such as "4, not 3". */
export function drawCheck(tone, text) {
  return h(`span.saved.checked.${tone}`, icon(ICONS[tone]), text);
}

/** Entries are a mark and its meaning, or false. */
export function drawKey(entries) {
  return h("ul.legend", entries.filter(Boolean).map(([mark, text]) => h("li", h("span", { "aria-hidden": "true" }, mark), text)));
}

/** Ties parts of a drawing to steps. They are made once, and a step only changes their classes. */
export function makeClock(jump) {
  const updates = [];
  const clock = {
    each: (update) => updates.push(update),
    /** Blank before step `at`, and ringed during it. A click on a box leads there. */
    from(at, element) {
      clock.each((now) => {
        element.classList.toggle("later", now < at);
        element.classList.toggle("now", now === at);
      });
      if (element.matches(".box")) element.addEventListener("click", () => jump(at));
      return element;
    },
    /** Shows a part from step `first` until just before step `end`. */
    during(first, end, element) {
      clock.each((now) => element.toggleAttribute("hidden", now < first || now >= (end ?? Infinity)));
      return element;
    },
    show: (now) => updates.forEach((update) => update(now)),
  };
  return clock;
}
