// The playground: build a step from two calls, predict its outcome, then see the real run.
import { drawLine } from "./diff.js";
import { ICONS, badge, fill, h, icon, prose } from "../../../views/web/dom.js";
import { BEHAVIOURS, connect, switcher } from "./on_demand.js";
import { drawTimeline } from "../../../views/web/timeline.js";

const CALLS = { plain: "plain", no_sync: "no_sync", no_grad: "no_grad", module: ".module" };
const SWITCHES = {
  first: ["First call", CALLS],
  second: ["Second call", CALLS],
  mode: ["Mode", { train: "train", eval: "eval" }],
  sync: ["Buffer broadcast", { on: "on", off: "off" }],
  buffer_sync: ["PyTorch", BEHAVIOURS],
};
const OUTCOMES = {
  together: "It runs, and the gradients are averaged",
  apart: "It runs, but the gradients are not averaged",
  inplace: "It raises the in-place error",
  other: "It raises another error",
};

export function draw(element, state, kernel) {
  const lookup = connect(state, kernel, update);
  const { choice } = lookup;
  const key = () => Object.keys(SWITCHES).map((name) => choice[name]).join("/");
  const firstGuesses = new Map(); // whether each was right, by key
  let guess, shown, stop;

  const [code, verdict, run, score] = [h(".code"), h("p.told", { role: "status" }), h(".run"), h("span.score.muted")];
  const otherName = h("p.other-name.muted", prose(state.otherName));
  const answers = Object.entries(OUTCOMES).map(([outcome, text]) => {
    const [mark, note] = [h("span.mark"), h("span.whose")];
    const button = h("button", { type: "button", onclick: () => guess === undefined && reveal(outcome) }, mark, h("span.wording", text), note);
    return { outcome, mark, note, button };
  });
  const skip = h("button.quiet", { type: "button", onclick: () => guess === undefined && reveal(null) }, "Just show me");

  function reveal(outcome) {
    guess = outcome;
    lookup.ask();
    update();
  }

  function update() {
    const result = guess === undefined ? undefined : lookup.get(key());
    fill(code, state.codes[key()].trimEnd().split("\n").map((line) => drawLine(` ${line}`)));
    otherName.hidden = choice.sync === "on";
    for (const { outcome, mark, note, button } of answers) {
      const tone = result && (outcome === result.outcome ? "good" : outcome === guess && "bad");
      button.className = tone || (outcome === guess ? "info" : "");
      button.ariaDisabled = guess !== undefined;
      fill(mark, tone ? icon(ICONS[tone]) : null);
      fill(note, outcome === guess ? "your answer" : tone ? "what happened" : null);
    }
    skip.ariaDisabled = guess !== undefined;
    if (result && shown === key()) return;
    shown = result && key();
    stop?.();
    fill(verdict);
    if (!result) return fill(run, guess !== undefined && lookup.absence());
    const isRight = guess === result.outcome;
    if (!firstGuesses.has(key())) firstGuesses.set(key(), guess && isRight);
    const counted = [...firstGuesses.values()].filter((each) => each !== null);
    fill(score, counted.length > 0 && `${counted.filter(Boolean).length} of ${counted.length} right at the first try`);
    fill(verdict, guess && (isRight ? badge("good", "Right") : badge("bad", "Not quite")), " ", h("strong", `${OUTCOMES[result.outcome]}. `), prose(result.why));
    stop = drawTimeline(run, result.timeline, { atTarget: true });
  }

  const switchers = Object.entries(SWITCHES).map(([name, [legend, options]]) =>
    switcher(legend, options, choice[name], (value) => {
      choice[name] = value;
      guess = undefined;
      update();
    }),
  );
  const predict = h(".predict", { role: "group", "aria-label": "Predict" }, h("p.kicker", "Predict"), answers.map((each) => each.button), h(".caption", score, skip));
  element.append(
    h(
      ".playground",
      { role: "group", "aria-label": "Playground" },
      h(".switchers", switchers.slice(0, 2)),
      h(".switchers", switchers.slice(2)),
      h(".bench", h(".step", h("p.kicker", "Each of two ranks runs"), code, otherName), predict),
      verdict,
      run,
    ),
  );
  update();
  return () => {
    lookup.close();
    stop?.();
  };
}
