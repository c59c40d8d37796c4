// Results by key: from the page itself, or from the kernel where there is one. See on_demand.py.
import { h } from "../../../views/web/dom.js";

let groups = 0;

// JupyterLab gives this class to a widget whose kernel was restarted, or that was rebuilt from saved widget state.
const GONE = ".jupyter-widgets-disconnected";

/** The widget's model as `connect` needs it. The controls beside it are hidden once its kernel is gone. */
export function kernelOf(model, el) {
  if (!document.getElementById("ddpviz-gone")) document.head.append(h("style", { id: "ddpviz-gone" }, `.ddpviz-needs-kernel${GONE} { display: none; }`));
  return Object.assign(Object.create(model), { isGone: () => el.closest(GONE) !== null });
}

/** `kernel` comes from `kernelOf`, or is undefined on a static page. `redraw` is called when results arrive. */
export function connect(state, kernel, redraw) {
  const events = ["change:results", "change:running", "change:problem", "comm_live_update"];
  const changed = () => redraw();
  for (const event of events) kernel?.on(event, changed);
  const lookup = {
    choice: { ...(kernel?.get("choice") ?? state.choice) },
    get: (key) => (kernel?.get("results") ?? state.results)[key],
    ask: () => kernel && !kernel.isGone() && kernel.send({ ...lookup.choice }),
    close: () => events.forEach((event) => kernel?.off(event, changed)),
    /** What stands in the place of a result that is not here. */
    absence() {
      if (!kernel) return h("p.absent", "This was not run when this copy was saved. Run the cell in JupyterLab to see it.");
      if (kernel.isGone()) return h("p.absent", "This was not run, and the kernel that made this view is gone. Run the cell again to see it.");
      const [running, problem] = [kernel.get("running"), kernel.get("problem")];
      if (running) return h("p.absent", `${running}…`);
      if (!problem) return h("p.absent", "Waiting for the kernel. If it was restarted, run the cell again.");
      return h(".absent", h("pre", problem), h("button", { type: "button", onclick: lookup.ask }, "Try again"));
    },
  };
  return lookup;
}

/** Radio buttons in a strip. `options` maps each value to its label. */
export function switcher(legend, options, current, choose) {
  const name = `group${groups++}`;
  const buttons = Object.entries(options).map(([value, label]) =>
    h("label", h("input", { type: "radio", name, value, checked: value === current, onchange: () => choose(value) }), h("span", label)),
  );
  return h("fieldset.switcher", h("legend", legend), h(".strip", buttons));
}

export const BEHAVIOURS = { bump: "up to 2.11", preserve: "from 2.12" };
