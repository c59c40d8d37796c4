// What each message in trace/messages.py means, and what to try.
import { PASSAGES } from "./passages.js";
import { readInplace } from "./suspects.js";

const MAX_NAMES = 6;

const option = (name, why, check) => ({ name, why, check });
const READINGS = {
  inplace: readInplace,
  "ready-twice": (error, fixes) => ({
    title: "DDP counted one gradient twice",
    facts: named(error),
    others: [
      option("Several forwards with `find_unused_parameters=True`", "Only the last forward decides what is unused.", fixes["one-forward"]),
      option("One layer in two checkpoints", "Each reentrant checkpoint runs a backward of its own.", fixes["non-reentrant"]),
      option("A parameter that is used outside the forward", "With that flag, DDP has already written it off as unused.", fixes["inside-forward"]),
    ],
    advice: "The message is the same for all three. Turning the buffer broadcast off does not help, and neither does PyTorch 2.12.",
    lessons: [PASSAGES.readyTwice],
  }),
  "unfinished-reduction": (error, fixes) => ({
    title: "DDP is still waiting for a gradient from the step before",
    facts: named(error),
    others: [
      option("A parameter that is never used", "", fixes["freeze-unused"]),
      option("A parameter that only some steps use", "", fixes["find-unused"]),
      option("A parameter that is used, but cut off from the loss", "`detach()`, `no_grad` or a reentrant checkpoint can do that.", "Remove the cut. `find_unused_parameters=True` would hide it, and leave the layer untrained."),
    ],
    advice: "The fault is in the step before the one that raised. `TORCH_DISTRIBUTED_DEBUG=INFO` makes the message name the parameters.",
    lessons: [PASSAGES.unused],
  }),
  "unused-output": (error) => ({
    title: "The forward returned something that the loss did not use",
    facts: [["Already on", "`find_unused_parameters`. It excuses only the parameters that lead to no output."], ...named(error)],
    others: [
      option("The loss goes around the outputs", "It comes from a tensor that a hook or an attribute kept.", "Return that tensor from `forward`, and compute the loss from what the wrapper returns."),
      option("The outputs are in a dataclass", "DDP then waits for every one of them.", "Return a tuple or a dict, or only what the loss uses."),
    ],
    advice: "The fault is in the step before the one that raised. `TORCH_DISTRIBUTED_DEBUG=INFO` makes the message name the parameters.",
    lessons: [PASSAGES.unusedOutput],
  }),
  "graph-changed": (error, fixes) => ({
    title: "This step used other parameters than the first",
    advice: `\`static_graph=True\` promises that every step uses the same ones. ${fixes["dynamic-graph"]} PyTorch 1.13 can also raise this for several forwards in one step.`,
    lessons: [PASSAGES.graphChanged],
  }),
  "static-graph-no-sync": (error, fixes) => ({
    title: "DDP was asked to average gradients that it was not expecting",
    advice: `This internal check fails when the first backward under \`static_graph=True\` runs inside \`no_sync()\`, as it does in gradient accumulation. ${fixes["no-static-graph"]}`,
  }),
  "second-backward": (error, fixes) => ({
    title: "Backward reached a graph that was already used",
    advice: `${fixes["fresh-graph"]} If two losses share a forward, add them and call \`backward\` once. In a training loop, \`retain_graph=True\` often just trades this for the in-place error.`,
    lessons: [PASSAGES.carriedState],
  }),
  leaf: () => ({
    title: "An in-place write to a tensor that is being trained",
    advice: "This is not the buffer broadcast, and here the traceback does end at the write. Make a new tensor, or if you mean to change a weight, do it under `torch.no_grad()` after the backward.",
    lessons: [PASSAGES.writes],
  }),
  view: () => ({
    title: "An in-place write to a view that autograd cannot follow",
    advice: "The view came from an operation with several results, such as `chunk`, `split` or `unbind`, from a custom `Function`, or from a line under `no_grad`. The traceback ends at the write, or at the view's first use after a write to its base. Make a new tensor there: `y = y + x` for `y += x`, and `inplace=False`. Or clone the view where you make it, as in `y = y.clone()`.",
    lessons: [PASSAGES.views],
  }),
  "hook-view": () => ({
    title: "An in-place write to a tensor that a backward hook watches",
    advice: "`register_full_backward_hook` turns a module's inputs and outputs into views that must not be written to. The write is often the next layer's `ReLU(inplace=True)`, and the traceback ends at it. Pass `inplace=False`, write `y = y + x` for `y += x`, or remove the hook.",
  }),
  anomaly: ({ operation }) => ({
    title: "Anomaly mode says where a backward failed",
    facts: [["Failed in", `\`${operation}\``]],
    advice: "The traceback under this warning ends at the forward's call of that operation. For the in-place error, that line saved the tensor, and some later line wrote to it. Paste the `RuntimeError` that follows as well.",
    lessons: [PASSAGES.anomaly],
    tone: "info",
  }),
  "not-a-number": () => ({
    title: "Anomaly mode found a gradient that is NaN",
    advice: "This is not the in-place error. The warning above it ends at the forward's call of the operation. Keep that operation's input in range: look for a `sqrt`, a `log` or a division at zero. With `GradScaler`, an overflow in some steps is expected, so turn anomaly mode off.",
  }),
  "sync-batchnorm-on-cpu": () => ({
    title: "SyncBatchNorm does not run on the CPU",
    advice: "Move the model to its GPU before wrapping it. Without one, keep BatchNorm and choose another fix.",
    lessons: [PASSAGES.decision],
  }),
  "new-flag": () => ({
    title: "That code does not know `forward_sync_buffers`",
    advice: "DDP has this argument from PyTorch 2.13. Before that, write `broadcast_buffers=False`.",
    lessons: [PASSAGES.flags],
  }),
  "old-flag": () => ({
    title: "A warning that the flag has a new name",
    advice: "The old name still works. `forward_sync_buffers=False` differs in one way: it still copies rank 0's buffers once, at wrapping.",
    lessons: [PASSAGES.flags],
    tone: "info",
  }),
  "unequal-models": (error, fixes) => ({
    title: "At wrapping, the ranks did not agree on the model",
    others: [
      option("The models differ", "A size may come from a rank's own data, or a layer may be frozen on only some ranks.", fixes["same-model"]),
      option("Another rank was not wrapping that model", "It had stopped, or was in another collective. The numbers in the message then mean nothing.", fixes["same-collectives"]),
    ],
    advice: "Just before wrapping, print the shapes of the parameters that require a gradient, on every rank.",
  }),
  "unequal-sizes": (error, fixes) => ({
    title: "The ranks passed tensors of different sizes to one collective",
    others: [
      option("A buffer, or a tensor that you send, has another size on each rank", "DDP broadcasts the buffers before a forward.", fixes["same-sizes"]),
      option("The ranks are in different collectives", "One rank's message was taken for another.", fixes["same-collectives"]),
    ],
    advice: "This is Gloo's own check, and it can abort the rank with no Python traceback. `ddpviz explain train.py` shows each rank's call.",
  }),
  timeout: ({ operation }, fixes) => ({
    title: "A rank gave up waiting for the others",
    facts: operation ? [["Waiting in", `\`${operation}\``]] : [],
    others: [
      option("One rank calls the DDP model alone", "If the model has buffers, that call broadcasts, even in validation.", fixes["module-alone"]),
      option("The ranks have different numbers of batches", "", fixes["join"]),
      option("Another rank is slow, stuck or dead", "", "Read that rank's log."),
    ],
    advice: "The message shows who waited, and not why.",
    lessons: [PASSAGES.loneRank, PASSAGES.join, PASSAGES.timeout],
  }),
  "socket-timeout": () => ({
    title: "A connection timed out",
    advice: "If the traceback goes through `torch.distributed`, this rank waited for another that was slow, had stopped, or was in another collective. Read the other ranks' logs. Downloads and network disks time out in the same words.",
    lessons: [PASSAGES.timeout],
    tone: "info",
  }),
  "lost-peer": () => ({
    title: "A connection was lost",
    advice: "Between ranks this is usually an echo: another rank stopped first, and its error is the one to read.",
    tone: "info",
  }),
  "socket-closed": () => ({
    title: "The process at the other end has gone",
    advice: "It may be another rank, the launcher or a loader's worker. Look for an earlier error, or for a process that was killed for lack of memory.",
    tone: "info",
  }),
  "no-gloo-device": () => ({
    title: "This build of PyTorch cannot start Gloo",
    advice: "No DDP program can run on it with Gloo, whatever its code. The Windows builds of 2.8, 2.9 and 2.10 have this fault. Install a release that works: `python -m pip install torch==2.7.1 torchvision==0.22.1`.",
  }),
  launcher: () => ({
    title: "The launcher reports that a rank failed",
    advice: "This is only its summary. The rank's own error, if it printed one, is further up in the log.",
    tone: "info",
  }),
};

/**
 * A reading for each error. Those that are no fault in themselves go last.
 * `fixes` is trace/fixes.py's advice. With `isNewTorch`, the errors come from PyTorch 2.12 or later.
 */
export function read(errors, fixes, isNewTorch = false) {
  const readings = errors.map((error) => ({ tone: "bad", kind: error.kind, ranks: error.ranks, ...READINGS[error.kind](error, fixes, isNewTorch) }));
  return ["bad", "info"].flatMap((tone) => readings.filter((reading) => reading.tone === tone));
}

function named({ names }) {
  if (!names) return [];
  const shown = names.slice(0, MAX_NAMES).map((name) => `\`${name}\``).join(", ");
  return [[names.length > 1 ? "Parameters" : "Parameter", names.length > MAX_NAMES ? `${shown} and more` : shown]];
}
